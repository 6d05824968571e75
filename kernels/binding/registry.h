// The back ends that this process has loaded, by name.
#pragma once

#include <string>

#include "abi/sprat.h"

namespace sprat {

// Returns why the library cannot be used, or an empty string. Libraries are never unloaded.
std::string load_backend(const std::string& name, const std::string& path);

// Throws if no such back end was loaded.
const SpratBackend& loaded_backend(const std::string& name);

}  // namespace sprat
