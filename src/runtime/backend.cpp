#include "runtime/backend.h"

#include "base/message.h"
#include "runtime/cpu/backend.h"
#include "runtime/cuda/backend.h"

namespace plait {

BackendChoice::BackendChoice(const std::string& platform) : gpus_(platform == "cpu" ? 0 : cuda::visible_gpus()) {
  if (!platform.empty() && platform != "cpu" && platform != "cuda")
    refuse("PLAIT_PLATFORM must be 'cpu' or 'cuda', but is '", platform, "'.");
  if (platform == "cuda" && gpus_ == 0) {
    refuse(
        "PLAIT_PLATFORM is 'cuda', but PyTorch sees no GPU here. Check that it is a CUDA build, that nvidia-smi "
        "works, and CUDA_VISIBLE_DEVICES.");
  }
}

std::unique_ptr<Backend> BackendChoice::make(int64_t devices, int64_t process_on_host) const {
  if (gpus_ == 0) return cpu::make_backend(devices);
  Shape gpus = iota(devices);
  for (int64_t& gpu : gpus) gpu = (process_on_host * devices + gpu) % gpus_;
  return cuda::make_backend(gpus);
}

}  // namespace plait
