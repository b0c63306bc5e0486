// Compiled kernels on disk, in plait/kernels under XDG_CACHE_HOME or else ~/.cache. Processes may share the folder.
// If it cannot be read or written, kernels are compiled again.
#pragma once

#include <optional>
#include <string>

namespace plait::cuda {

// `text` is the source, with the compiler's version and options in a comment.
std::optional<std::string> find_cached_kernel(const std::string& text);
void cache_kernel(const std::string& text, const std::string& binary);

}  // namespace plait::cuda
