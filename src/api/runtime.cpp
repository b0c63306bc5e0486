#include "api/runtime.h"

#include <charconv>
#include <cstdlib>

#include "base/message.h"
#include "device/backend.h"

namespace plait {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int64_t count_from(const char* name) {
  const std::string text = variable(name);
  int64_t count = 1;
  const char* end = text.data() + text.size();
  if (!text.empty() && (std::from_chars(text.data(), end, count).ptr != end || count < 1)) {
    refuse(name, " must be a whole number from 1 on, but is '", text, "'.");
  }
  return count;
}

void check_environment() {
  const std::string platform = variable("PLAIT_PLATFORM");
  if (platform == "cuda")
    refuse("PLAIT_PLATFORM is 'cuda', but this version of plait runs on CPUs only. Use 'cpu'.");
  if (!platform.empty() && platform != "cpu") refuse("PLAIT_PLATFORM must be 'cpu', but is '", platform, "'.");
  if (count_from("WORLD_SIZE") > 1) {
    refuse("WORLD_SIZE is ", variable("WORLD_SIZE"),
           ", but this version of plait runs in one process only. Start the "
           "script without torchrun, and give the number of devices to plait.use_spmd.");
  }
}

}  // namespace

bool start_runtime(std::optional<int64_t> devices) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Engine::started()) {
    const int64_t running = Engine::get().device_count();
    if (devices && *devices != running) {
      refuse("use_spmd: asked for ", counted(*devices, "device", "devices"),
             ", but the runtime has already started with ", running, ". Call plait.use_spmd(devices=", *devices,
             ") before any other use of plait.");
    }
    return false;
  }
  check_environment();
  const int64_t count = devices ? *devices : count_from("PLAIT_DEVICES");
  if (count < 1 || count > kMaxLocalDevices) {
    refuse("use_spmd: the number of devices must be from 1 to ", kMaxLocalDevices, ", but got ", count, ".");
  }
  TORCH_CHECK(!c10::is_privateuse1_backend_registered(),
              "plait needs PyTorch's one slot for an outside device, but '", c10::get_privateuse1_backend(),
              "' has taken it.");
  Engine::start(count);
  register_backend();
  return true;
}

int64_t device_count() {
  start_runtime();
  return Engine::get().device_count();
}

void sync(bool wait) {
  start_runtime();
  Engine::get().sync();
  if (wait) Engine::get().wait();
}

}  // namespace plait
