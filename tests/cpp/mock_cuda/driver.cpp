// The functions of CUDA's driver. They give CUDA's errors for what it refuses.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <fstream>

#include "cubin.h"
#include "grid.h"
#include "settings.h"
#include "streams.h"

namespace mock {
namespace {

// The values of CUresult.
constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kNotInitialized = 3;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kNoBinaryForGpu = 209;
constexpr int kInvalidHandle = 400;
constexpr int kNotFound = 500;

// The values of CUdevice_attribute.
constexpr int kMultiprocessorCount = 16;
constexpr int kMajorVersion = 75;
constexpr int kMinorVersion = 76;

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxBlocks = (1U << 31) - 1;
// With the shim's own byte and its padding.
constexpr size_t kMaxSharedBytes = (48 << 10) + 32;

std::atomic<bool> is_initialized{false};
// A context is the address of its GPU's number.
std::array<int, kGpus> contexts{0, 1};

// Modules are never unloaded.
struct Module {
  void* library;
  int gpu;
  bool cooperates;
  size_t shared_bytes;

  // Of the calling thread.
  std::span<char> shared_memory() const {
    char* start = nullptr;
    if (dlsym(library, "mock_shared") == nullptr ||
        dlinfo(library, RTLD_DI_TLS_DATA, static_cast<void*>(&start)) != 0)
      fail(dlerror());
    // glibc may give no address for a block that it has yet to enter for this thread. That is then not poisoned.
    return {start, start != nullptr ? shared_bytes : 0};
  }
};

struct Function {
  const Module* module;
  std::string name;
  Kernel kernel;
};

template <typename T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

size_t thread_local_bytes(const char* object) {
  const auto file = read_at<ElfW(Ehdr)>(object);
  for (size_t i = 0; i < file.e_phnum; ++i) {
    const auto segment = read_at<ElfW(Phdr)>(object + file.e_phoff + i * file.e_phentsize);
    if (segment.p_type == PT_TLS) return segment.p_memsz;
  }
  return 0;
}

int check_device(int device) {
  if (!is_initialized) return kNotInitialized;
  return device >= 0 && device < kGpus ? kSuccess : kInvalidDevice;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned flags) {
  if (flags != 0) return kInvalidValue;
  is_initialized = true;
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return check_device(index);
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  if (const int error = check_device(device)) return error;
  *context = &contexts.at(device);
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case kMultiprocessorCount: *value = settings.multiprocessors; break;
    case kMajorVersion: *value = settings.architecture / 10; break;
    case kMinorVersion: *value = settings.architecture % 10; break;
    default: return kInvalidValue;
  }
  return check_device(device);
}

int cuCtxSetCurrent(void* context) {
  this_thread.has_context = context != nullptr;
  if (context != nullptr) this_thread.gpu = *static_cast<int*>(context);
  return kSuccess;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* /*function*/, int threads, size_t /*shared*/) {
  *blocks = std::max(768 / threads, 1);
  return kSuccess;
}

int cuModuleLoadData(void** module, const void* image) {
  if (!this_thread.has_context) return kInvalidContext;
  const auto header = read_at<CubinHeader>(static_cast<const char*>(image));
  if (header.magic != CubinHeader::kMagic) return kInvalidImage;
  if (static_cast<int>(header.architecture) != settings.architecture) return kNoBinaryForGpu;
  const char* start = static_cast<const char*>(image) + sizeof(header);
  const std::string_view object(start, header.object_bytes);
  const size_t shared_bytes = thread_local_bytes(start);
  if (shared_bytes > kMaxSharedBytes) fail("a kernel has more than 48 KiB of shared memory");
  const ScratchFolder folder;
  std::ofstream(folder.file("kernel.so"), std::ios::binary) << object;
  void* library = dlopen(folder.file("kernel.so").c_str(), RTLD_NOW);
  if (library == nullptr) fail(dlerror());
  const auto imports = [&](const char* name) { return object.find(name) != std::string_view::npos; };
  *module = new Module{library, this_thread.gpu, imports("mock_barrier") || imports("mock_shuffle"), shared_bytes};
  return kSuccess;
}

int cuModuleGetFunction(void** function, void* handle, const char* name) {
  const auto* module = static_cast<const Module*>(handle);
  const void* kernel = dlsym(module->library, (std::string(kKernelPrefix) + name).c_str());
  if (kernel == nullptr) return kNotFound;
  *function = new Function{module, name, *static_cast<const Kernel*>(kernel)};
  return kSuccess;
}

int cuLaunchKernel(void* handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra) {
  if (!this_thread.has_context) return kInvalidContext;
  const auto* function = static_cast<const Function*>(handle);
  if (function == nullptr || function->module->gpu != this_thread.gpu ||
      gpu_of(stream_of(stream)) != this_thread.gpu)
    return kInvalidHandle;
  if (blocks == 0 || blocks > kMaxBlocks || threads == 0 ||
      threads > std::min(kMaxThreads, function->kernel.max_threads) || arguments == nullptr)
    return kInvalidValue;
  if (blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1 || shared_bytes != 0 || extra != nullptr)
    fail("only launches of one dimension with no dynamic shared memory are implemented");
  std::vector<std::max_align_t> argument(function->kernel.argument_bytes / sizeof(std::max_align_t) + 1);
  std::memcpy(argument.data(), arguments[0], function->kernel.argument_bytes);
  journal.add(Launch{function->name});
  run({function->name, function->kernel, argument.data(), blocks, threads, function->module->cooperates,
       function->module->shared_memory(), stream_of(stream)});
  return kSuccess;
}

int cuGetErrorString(int error, const char** text) {
  static const std::map<int, const char*> texts{{kSuccess, "no error"},
                                                {kInvalidValue, "invalid argument"},
                                                {kNotInitialized, "initialization error"},
                                                {kInvalidDevice, "invalid device ordinal"},
                                                {kInvalidImage, "device kernel image is invalid"},
                                                {kInvalidContext, "invalid device context"},
                                                {kNoBinaryForGpu, "no kernel image is available for the device"},
                                                {kInvalidHandle, "invalid resource handle"},
                                                {kNotFound, "named symbol not found"}};
  *text = texts.contains(error) ? texts.at(error) : nullptr;
  return *text != nullptr ? kSuccess : kInvalidValue;
}
}
#pragma GCC visibility pop

}  // namespace mock
