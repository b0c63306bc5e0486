#include "grid.h"

#include <deque>
#include <unordered_map>

#include "fiber.h"
#include "memory.h"
#include "settings.h"
#include "streams.h"

namespace mock {
namespace {

constexpr unsigned kWarp = 32;

void thread_body();

struct Thread {
  enum class State : uint8_t { ready, at_shuffle, at_barrier, left };

  explicit Thread(size_t number) : fiber(thread_body, number) {}

  Fiber fiber;
  State state = State::ready;
  // Of the barrier or shuffle in the kernel's text.
  int line = 0;
  unsigned mask = 0;
  unsigned partner = 0;
  float sent = 0;
  float received = 0;
};
using enum Thread::State;

class Runner {
 public:
  explicit Runner(const Grid& grid)
      : grid_(grid), place_{{0, 0, 0}, {0, 0, 0}, {grid.threads, 1, 1}, {grid.blocks, 1, 1}} {
    thread_local std::deque<Thread> pool;
    for (size_t t = 0; grid.cooperates && t < grid.threads; ++t)
      threads_.push_back(t < pool.size() ? &pool[t] : &pool.emplace_back(t));
  }

  const Place& place() const { return place_; }
  Thread& thread() { return *threads_[place_.thread[0]]; }
  void run_thread() const { grid_.kernel.run(grid_.argument); }

  // A warp goes as far as it can before the next one starts, so a missing barrier shows.
  void run_block(unsigned block) {
    place_.block[0] = block;
    std::ranges::fill(grid_.shared_memory, '\xff');
    if (!grid_.cooperates) {
      for (unsigned t = 0; t < grid_.threads; ++t) {
        place_.thread[0] = in_turn(t, grid_.threads);
        run_thread();
      }
      return;
    }
    const unsigned warps = (grid_.threads + kWarp - 1) / kWarp;
    do {
      for (Thread* each : threads_) each->state = ready;
      for (unsigned w = 0; w < warps; ++w) run_warp(in_turn(w, warps) * kWarp);
      const Thread& first = *threads_[0];
      for (const Thread* each : threads_) {
        if (each->state != first.state || (first.state == at_barrier && each->line != first.line))
          fault("has a barrier that only some threads reach");
      }
    } while (threads_[0]->state == at_barrier);
  }

  void* reach(uint64_t address, unsigned bytes, unsigned alignment, bool writes) {
    if ((address & (alignment - 1)) != 0) bad_access(writes, "a misaligned address");
    if (address < kDeviceBit) {
      if (!is_pinned(address, bytes)) bad_access(writes, "host memory that is not pinned");
      return std::bit_cast<void*>(address);
    }
    const uint64_t number = address >> kOffsetBits;
    Window& window = recent_[writes ? 1 : 0][number % recent_[0].size()];
    if (window.number != number) window = open(address, writes);
    const uint64_t offset = address - (number << kOffsetBits) - kStartOffset;
    // A read of an aligned vector cannot cross into another page.
    if (offset >= window.bytes || (offset + bytes > window.bytes && (writes || bytes != alignment))) {
      bad_access(writes, "out of bounds: " + std::to_string(bytes) + " bytes at " +
                             std::to_string(static_cast<int64_t>(offset)) + " of " + std::to_string(window.bytes));
    }
    return window.memory + offset;
  }

 private:
  struct Window {
    uint64_t number = 0;
    uint64_t bytes = 0;
    char* memory = nullptr;
  };

  [[noreturn]] void fault(const std::string& what) const {
    fail(grid_.name + " " + what + " (block " + std::to_string(place_.block[0]) + ", thread " +
         std::to_string(place_.thread[0]) + ")");
  }
  [[noreturn]] void bad_access(bool writes, const std::string& what) const {
    fault((writes ? "writes " : "reads ") + what);
  }

  // Even blocks take their threads from the last to the first.
  unsigned in_turn(unsigned turn, unsigned count) const {
    return place_.block[0] % 2 == 0 ? count - 1 - turn : turn;
  }

  void run_warp(unsigned first) {
    const std::span lanes(threads_.data() + first, std::min(kWarp, grid_.threads - first));
    for (bool has_shuffled = true; has_shuffled;) {
      for (unsigned turn = 0; turn < lanes.size(); ++turn) {
        place_.thread[0] = first + in_turn(turn, lanes.size());
        if (thread().state == ready) thread().fiber.resume();
      }
      has_shuffled = shuffle(lanes);
    }
  }

  // Of the lanes that the first waiting lane names.
  bool shuffle(std::span<Thread*> lanes) {
    const auto waiting = std::ranges::find(lanes, at_shuffle, &Thread::state);
    if (waiting == lanes.end()) return false;
    const Thread& leader = **waiting;
    const auto is_named = [&](size_t lane) { return lane < lanes.size() && (leader.mask >> lane & 1) != 0; };
    if (!is_named(waiting - lanes.begin())) fault("has a shuffle whose mask leaves out its own lane");
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      if (!is_named(lane)) continue;
      Thread& each = *lanes[lane];
      if (each.state != at_shuffle || each.line != leader.line || each.mask != leader.mask ||
          !is_named(each.partner))
        fault("has a shuffle that only some lanes reach");
      each.received = lanes[each.partner]->sent;
      each.state = ready;
    }
    return true;
  }

  [[gnu::noinline]] Window open(uint64_t address, bool writes) {
    std::shared_ptr<Allocation>& allocation = used_[writes ? 1 : 0][address >> kOffsetBits];
    if (!allocation) {
      allocation = allocation_at(address);
      if (!allocation) bad_access(writes, "memory that has been freed");
      if (allocation->gpu != gpu_of(grid_.stream)) bad_access(writes, "another GPU's memory");
      timeline.use(allocation->usage, grid_.stream, writes, grid_.name);
    }
    return {address >> kOffsetBits, static_cast<uint64_t>(allocation->bytes), allocation->memory.get()};
  }

  const Grid& grid_;
  Place place_;
  std::vector<Thread*> threads_;
  // For reads and for writes, by the allocation's number.
  std::array<std::unordered_map<uint64_t, std::shared_ptr<Allocation>>, 2> used_;
  std::array<std::array<Window, 64>, 2> recent_;
};

thread_local Runner* runner = nullptr;

Thread& stop(Thread::State state, int line) {
  Thread& thread = runner->thread();
  thread.state = state;
  thread.line = line;
  thread.fiber.yield();
  return thread;
}

void thread_body() {
  while (true) {
    runner->run_thread();
    stop(left, 0);
  }
}

}  // namespace

// The odd blocks and then the even ones, each from the last to the first.
void run(const Grid& grid) {
  Runner own(grid);
  runner = &own;
  const int64_t blocks = grid.blocks;
  const int64_t edge = settings.edge_blocks > 0 ? settings.edge_blocks : blocks;
  for (const int64_t parity : {1, 0}) {
    for (int64_t block = blocks - 1; block >= 0; --block) {
      if (block % 2 == parity && (block < edge || block >= blocks - edge)) own.run_block(block);
    }
  }
  runner = nullptr;
}

#pragma GCC visibility push(default)
extern "C" {

const Place* mock_place() { return &runner->place(); }

void* mock_reach(const void* address, unsigned bytes, unsigned alignment, bool writes) {
  return runner->reach(std::bit_cast<uint64_t>(address), bytes, alignment, writes);
}

void mock_barrier(int line) { stop(at_barrier, line); }

float mock_shuffle(unsigned mask, float value, int lanes, int line) {
  Thread& thread = runner->thread();
  thread.mask = mask;
  thread.sent = value;
  thread.partner = (runner->place().thread[0] ^ lanes) % kWarp;
  return stop(at_shuffle, line).received;
}
}
#pragma GCC visibility pop

}  // namespace mock
