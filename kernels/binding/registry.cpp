#include "binding/registry.h"

#include <dlfcn.h>
#include <elf.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

namespace sprat {
namespace {

std::shared_mutex registry_mutex;
std::map<std::string, const SpratBackend*> registry;

// dlopen maps a truncated library without complaint, then dies of SIGBUS on the missing pages.
bool is_truncated(const std::string& path) {
  Elf64_Ehdr header;
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(&header), sizeof header)) return false;
  if (std::string_view(reinterpret_cast<char*>(header.e_ident), SELFMAG) != ELFMAG) return false;
  // Tools that patch a library may append segments after its section headers.
  uint64_t end = header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize;
  file.seekg(header.e_phoff);
  for (int index = 0; index < header.e_phnum; ++index) {
    Elf64_Phdr segment;
    if (!file.read(reinterpret_cast<char*>(&segment), sizeof segment)) return true;
    end = std::max(end, segment.p_offset + segment.p_filesz);
  }
  return std::filesystem::file_size(path) < end;
}

}  // namespace

std::string load_backend(const std::string& name, const std::string& path) {
  if (is_truncated(path)) return "the file is truncated";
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
