// The mock's CUBIN is a shared object after a header, since the driver is not told its size.
#pragma once

#include <atomic>
#include <filesystem>

#include "journal.h"

namespace mock {

struct CubinHeader {
  static constexpr uint64_t kMagic = 0x6e696275636b636d;

  uint64_t magic = kMagic;
  uint64_t architecture = 0;
  uint64_t object_bytes = 0;
};

// The object has a `Kernel` under this and each kernel's name.
constexpr const char* kKernelPrefix = "mock_kernel_";

// No two in a process have the same path, which dlopen would take for the same library.
class ScratchFolder {
 public:
  ScratchFolder() {
    static std::atomic<int64_t> count{0};
    path_ = std::filesystem::temp_directory_path() / ("mock_cuda_" + std::to_string(++count) + "_XXXXXX");
    if (mkdtemp(path_.data()) == nullptr) fail("cannot make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string file(const char* name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

}  // namespace mock
