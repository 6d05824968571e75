#include "binding/registry.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

namespace sprat {
namespace {

std::shared_mutex registry_mutex;
std::map<std::string, const SpratBackend*> registry;

}  // namespace

std::string load_backend(const std::string& name, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
  const auto entry = reinterpret_cast<decltype(&sprat_backend)>(dlsym(library, "sprat_backend"));
  if (!entry) return "it does not export sprat_backend";
  const SpratBackend* table = entry();
  if (table->abi_version != SPRAT_ABI_VERSION) {
    return "its table has version " + std::to_string(table->abi_version) +
           ", and this sprat needs version " + std::to_string(SPRAT_ABI_VERSION);
  }
  const std::unique_lock lock(registry_mutex);
  registry[name] = table;
  return "";
}

const SpratBackend& loaded_backend(const std::string& name) {
  const std::shared_lock lock(registry_mutex);
  const auto found = registry.find(name);
  if (found == registry.end()) {
    throw std::runtime_error("sprat: back end " + name + " is not loaded");
  }
  return *found->second;
}

}  // namespace sprat
