#include "runtime/cuda/kernel_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "base/hash.h"
#include "base/message.h"

namespace plait::cuda {
namespace {

namespace fs = std::filesystem;

// What is loaded from it is run, so nobody else may be able to write there.
std::optional<fs::path> own_folder() {
  const char* caches = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const bool has_caches = caches != nullptr && caches[0] == '/';
  if (!has_caches && home == nullptr) return std::nullopt;
  fs::path folder = (has_caches ? fs::path(caches) : fs::path(home) / ".cache") / "plait" / "kernels";
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat about{};
  if (stat(folder.c_str(), &about) != 0 || about.st_uid != geteuid() || (about.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return std::nullopt;
  return folder;
}

std::string hash_text(std::string_view bytes) { return concat(std::hex, hash_bytes(bytes.data(), bytes.size())); }

}  // namespace

// A file has the text, a null character, the binary's hash, another, and the binary.
std::optional<std::string> find_cached_kernel(const std::string& text) {
  const std::optional<fs::path> folder = own_folder();
  if (!folder) return std::nullopt;
  std::ifstream file(*folder / hash_text(text), std::ios::binary);
  std::string source;
  std::string hash;
  std::getline(std::getline(file, source, '\0'), hash, '\0');
  std::string binary(std::istreambuf_iterator<char>(file), {});
  return source == text && hash == hash_text(binary) ? std::optional(std::move(binary)) : std::nullopt;
}

void cache_kernel(const std::string& text, const std::string& binary) {
  const std::optional<fs::path> folder = own_folder();
  if (!folder) return;
  const fs::path draft = *folder / concat(".", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  (file << text << '\0' << hash_text(binary) << '\0' << binary).flush();
  std::error_code ignored;
  if (file) fs::rename(draft, *folder / hash_text(text), ignored);
  fs::remove(draft, ignored);
}

}  // namespace plait::cuda
