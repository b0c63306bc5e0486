#include "api/runtime.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <charconv>
#include <cstdlib>
#include <iostream>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/message.h"
#include "device/torch/generator.h"
#include "device/torch/registration.h"
#include "runtime/threads.h"

namespace plait {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int64_t count_from(const char* name, int64_t otherwise = 1, int64_t least = 1) {
  const std::string text = variable(name);
  int64_t count = otherwise;
  const char* end = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), end, count);
  if (!text.empty() && (parsed.ec != std::errc() || parsed.ptr != end || count < least)) {
    refuse(name, " must be a whole number from ", least, " on, but is '", text, "'.");
  }
  return count;
}

BackendChoice backend_choice() { return BackendChoice(variable("PLAIT_PLATFORM")); }

Peers* join_peers(int64_t devices, const Platform& platform, const Connect& connect) {
  TORCH_CHECK(connect, "plait: WORLD_SIZE is ", variable("WORLD_SIZE"),
              ", so use_spmd must be given a function that connects the processes.");
  Patience patience;
  if (!variable("PLAIT_TIMEOUT").empty())
    patience.stall = patience.silence = std::chrono::seconds(count_from("PLAIT_TIMEOUT"));
  auto* peers = new Peers(connect(patience.stall.count()), patience);
  const std::string own = concat(devices, " on ", platform.name, "s");
  const std::vector<std::string> counts = peers->share({Channel::agreement}, own, "starting");
  if (std::ranges::count(counts, counts[0]) != std::ssize(counts)) {
    refuse("use_spmd: every process must have the same number of devices, but by rank they have ", join(counts),
           ".");
  }
  return peers;
}

// The exit status has been chosen by the time that the last step is waited for.
void fail_instead_of_succeeding(int status, void* /*argument*/) {
  if (status != EXIT_SUCCESS) return;
  std::cout.flush();
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(EXIT_FAILURE);
}

// Workers must not be inside PyTorch while its statics are destroyed. The main thread's thread_local objects go
// before all of those, which a function given to atexit would not.
struct StopAtExit {
  ~StopAtExit() {
    try {
      if (is_main_thread()) stop_runtime("");
    } catch (const std::exception& error) {
      std::cerr << "plait: a step failed as the program was ending: " << error.what() << "\n";
    }
  }
};

[[maybe_unused]] const bool stops_at_exit = [] {
  thread_local const StopAtExit stopper;
  return true;
}();

}  // namespace

int64_t default_device_count() {
  return count_from("PLAIT_DEVICES", backend_choice().default_device_count(count_from("LOCAL_WORLD_SIZE")));
}

int64_t launched_process_count() { return count_from("WORLD_SIZE"); }

bool use_spmd(std::optional<int64_t> devices, const Connect& connect) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Engine::started()) {
    const int64_t running = Engine::get().topology().local_count;
    if (devices && *devices != running) {
      refuse("use_spmd: asked for ", counted(*devices, "device", "devices"),
             ", but the runtime has already started with ", running, ". Call plait.use_spmd(devices=", *devices,
             ") before any other use of plait.");
    }
    return false;
  }
  const int64_t count = devices ? *devices : default_device_count();
  if (count < 1 || count > kMaxLocalDevices) {
    refuse("use_spmd: the number of devices must be from 1 to ", kMaxLocalDevices, ", but got ", count, ".");
  }
  TORCH_CHECK(!c10::is_privateuse1_backend_registered(),
              "plait needs PyTorch's one slot for an outside device, but '", c10::get_privateuse1_backend(),
              "' has taken it.");
  std::unique_ptr<Backend> backend = backend_choice().make(count, count_from("LOCAL_RANK", 0, 0));
  if (launched_process_count() == 1) {
    Engine::start(std::move(backend), count, nullptr);
  } else {
    const PoliteThreads polite;
    Peers* peers = join_peers(count, backend->platform(), connect);
    Engine::start(std::move(backend), count, peers);
  }
  register_device();
  return true;
}

void fail_at_exit() { on_exit(fail_instead_of_succeeding, nullptr); }

void stop_runtime(const std::string& failure, bool was_interrupted) {
  static std::atomic_flag stopped;
  if (!Engine::started() || in_forked_child() || stopped.test_and_set()) return;
  Peers* peers = Engine::get().peers();
  if (peers != nullptr && !failure.empty())
    peers->give_up(concat("rank ", peers->rank(), " has failed with ", failure));
  const auto leave = c10::make_scope_exit([&] {
    if (peers != nullptr) peers->leave();
    if (GpuLinks* links = Engine::get().runtime().links()) links->close();
  });
  try {
    Engine::get().finish(was_interrupted);
  } catch (const std::exception&) {
    if (!failure.empty()) return;  // it would hide the first error
    fail_at_exit();
    throw;
  }
}

const Topology& topology() {
  use_spmd();
  return Engine::get().topology();
}

int64_t devices_per_host() {
  return std::min(topology().local_count * count_from("LOCAL_WORLD_SIZE"), topology().device_count());
}

Shape local_gpus() { return Engine::started() ? Engine::get().runtime().backend().gpus() : Shape{}; }

void link_gpus(std::vector<c10::intrusive_ptr<c10d::Backend>> backends) {
  PLAIT_ASSERT(Engine::get().peers() != nullptr && backends.size() == local_gpus().size());
  Engine::get().runtime().use_links(*new GpuLinks(std::move(backends), *Engine::get().peers()));
}

std::vector<std::string> share_text(const std::string& name, const std::string& text) {
  if (topology().process_count == 1) return {text};
  const Tag tag{Channel::named, {static_cast<int64_t>(hash_bytes(name.data(), name.size()))}};
  return Engine::get().peers()->share(tag, text, name.c_str());
}

c10::Device device() {
  use_spmd();
  return {c10::kPrivateUse1, 0};
}

int64_t global_runtime_device_count() { return topology().device_count(); }
int64_t addressable_runtime_device_count() { return topology().local_count; }
int64_t process_index() { return topology().process; }
int64_t process_count() { return topology().process_count; }

void sync(bool wait) {
  use_spmd();
  Engine::get().sync();
  if (wait) Engine::get().wait();
}

void limit_memory(int64_t device_bytes, int64_t host_bytes) {
  if (device_bytes < 1 || host_bytes < 0)
    refuse("limit_memory: ", device_bytes, " and ", host_bytes, " are no sizes.");
  Engine::get().limit_memory(device_bytes, host_bytes);
}

void round_partials(bool rounds) {
  use_spmd();
  Engine::get().round_partials(rounds);
}

void manual_seed(uint64_t seed) {
  at::manual_seed(seed);
  at::Generator generator = default_generator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

RuntimeMetrics metrics() {
  use_spmd();
  const Report report = Engine::get().report();
  const Shape& received = report.counts.bytes_received;
  return {report.compiles,           report.executions,
          report.counts.collectives, received.empty() ? 0 : std::ranges::max(received),
          report.peak_bytes,         report.counts.gathered_ops,
          report.counts.host_ops};
}

void reset_metrics() {
  use_spmd();
  Engine::get().reset_report();
}

}  // namespace plait
