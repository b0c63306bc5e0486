#include "runtime/cuda/driver.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <array>
#include <map>
#include <vector>

#include "base/message.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/prelude.h"

namespace plait::cuda {
namespace {

// The values of CUdevice_attribute.
constexpr int kMultiprocessorCount = 16;
constexpr int kMajorVersion = 75;
constexpr int kMinorVersion = 76;

// Both libraries' functions give 0 for success.
class Library {
 public:
  // The process may have it already, as a CUDA build of PyTorch does.
  Library(const char* symbol, const std::vector<const char*>& files, const char* advice) {
    if (dlsym(RTLD_DEFAULT, symbol) != nullptr) return;
    for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* file : files) {
        handle_ = dlopen(file, flags);
        if (handle_ != nullptr) return;
      }
    }
    TORCH_CHECK(false, "plait cannot load ", join(files, " or "), ". ", advice,
                " To stay on the CPU, set PLAIT_PLATFORM=cpu.");
  }

  template <typename Result = int, typename... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return find<Result, Arguments...>(name)(arguments...);
  }

  template <typename Result, typename... Arguments>
  auto find(const char* name) const {
    void* function = dlsym(handle_, name);
    TORCH_CHECK(function != nullptr, "plait: CUDA's libraries here have no ", name, ".");
    return reinterpret_cast<Result (*)(Arguments...)>(function);
  }

 private:
  void* handle_ = RTLD_DEFAULT;
};

const Library& driver() {
  static const Library library("cuLaunchKernel", {"libcuda.so.1"}, "Install NVIDIA's driver.");
  return library;
}

const Library& nvrtc() {
  static const Library library(
      "nvrtcGetCUBIN", {"libnvrtc.so.13", "libnvrtc.so.12"},
      "It compiles its GPU kernels with NVRTC. Run `pip install nvidia-cuda-nvrtc` (for CUDA 12, "
      "nvidia-cuda-nvrtc-cu12), or put the CUDA toolkit's lib64 on LD_LIBRARY_PATH.");
  return library;
}

void require(int status, const char* name) {
  if (status == 0) return;
  const char* text = "an unknown error";
  driver().call("cuGetErrorString", status, &text);
  TORCH_CHECK(false, "plait: CUDA's ", name, " failed with ", text != nullptr ? text : "an unknown error", ".");
}

void drive(const char* name, auto... arguments) { require(driver().call(name, arguments...), name); }

std::string compile(const std::string& text, const std::vector<std::string>& options) {
  void* program = nullptr;
  TORCH_CHECK(nvrtc().call("nvrtcCreateProgram", &program, text.c_str(), "plait.cu", 0, nullptr, nullptr) == 0,
              "plait: NVRTC could not start.");
  const auto destroy = c10::make_scope_exit([&] { nvrtc().call("nvrtcDestroyProgram", &program); });
  const auto fetch = [&](const char* size_function, const char* function) {
    size_t size = 0;
    nvrtc().call(size_function, program, &size);
    std::string bytes(size, '\0');
    nvrtc().call(function, program, bytes.data());
    return bytes;
  };
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());
  TORCH_CHECK(nvrtc().call("nvrtcCompileProgram", program, static_cast<int>(pointers.size()), pointers.data()) == 0,
              "plait: NVRTC could not compile a kernel with ", join(options, " "), ":\n",
              fetch("nvrtcGetProgramLogSize", "nvrtcGetProgramLog").c_str());
  return fetch("nvrtcGetCUBINSize", "nvrtcGetCUBIN");
}

}  // namespace

Gpu::Gpu(int index) {
  nvrtc();  // so that its absence is told at the start, and not in the middle of a step
  int device = 0;
  drive("cuInit", 0U);
  drive("cuDeviceGet", &device, index);
  drive("cuDevicePrimaryCtxRetain", &context_, device);
  const auto attribute = [&](int which) {
    int value = 0;
    drive("cuDeviceGetAttribute", &value, which, device);
    return value;
  };
  architecture_ = 10 * attribute(kMajorVersion) + attribute(kMinorVersion);
  multiprocessors_ = attribute(kMultiprocessorCount);
}

Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Gpu*>;
  const std::scoped_lock lock(mutex);
  Gpu*& gpu = all[index];
  if (gpu == nullptr) gpu = new Gpu(index);
  return *gpu;
}

void Gpu::make_current() const { drive("cuCtxSetCurrent", context_); }

Function Gpu::function(const Source& source) {
  const std::scoped_lock lock(mutex_);
  Function& function = functions_[source.text];
  if (function != nullptr) return function;
  // An answer must not depend on which products and sums happen to meet in one kernel.
  const std::vector<std::string> options{concat("--gpu-architecture=sm_", architecture_), "--std=c++17",
                                         "--fmad=false"};
  int major = 0;
  int minor = 0;
  nvrtc().call("nvrtcVersion", &major, &minor);
  const std::string text =
      concat("// NVRTC ", major, ".", minor, " ", join(options, " "), "\n", kPrelude, source.text);
  std::optional<std::string> binary = find_cached_kernel(text);
  if (!binary) cache_kernel(text, binary.emplace(compile(text, options)));
  void* module = nullptr;
  drive("cuModuleLoadData", &module, binary->data());
  drive("cuModuleGetFunction", &function, module, source.name.c_str());
  return function;
}

int Gpu::resident_blocks(Function function, int threads) {
  int blocks = 0;
  drive("cuOccupancyMaxActiveBlocksPerMultiprocessor", &blocks, function, threads, size_t{0});
  return blocks;
}

void launch(Function function, int64_t blocks, int threads, void* stream, const int64_t* arguments) {
  using Size = unsigned;
  static const auto run =
      driver().find<int, Function, Size, Size, Size, Size, Size, Size, Size, void*, const void**, void**>(
          "cuLaunchKernel");
  const void* parameter = arguments;
  require(run(function, static_cast<Size>(blocks), 1, 1, threads, 1, 1, 0, stream, &parameter, nullptr),
          "cuLaunchKernel");
}

}  // namespace plait::cuda
