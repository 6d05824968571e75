// What the headers of the packages' GCC call and an old libstdc++ lacks. Every library links this.
//
// A torch from pip or a site module loads the system's libstdc++ before conda's can be found. With
// a static one, the binding would keep its exception state apart from that of torch, which catches.
#include <cxxabi.h>

#include <exception>
#include <new>
#include <sstream>
#include <string>

#if _GLIBCXX_RELEASE >= 14 && _GLIBCXX_USE_CXX11_ABI
template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);
template std::string std::stringbuf::str() const&;
template std::string std::stringbuf::str() &&;
template std::ostringstream::basic_ostringstream();
template std::stringstream::basic_stringstream();

// Weak, since Red Hat's compilers bring their own.
namespace std {
[[gnu::weak]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }

// <iostream> refers to this so that the standard streams exist. sprat writes to none.
[[gnu::weak]] void ios_base_library_init() {}
}  // namespace std

extern "C" [[gnu::weak]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception) abi::__cxa_begin_catch(exception);
  std::terminate();
}
#endif
