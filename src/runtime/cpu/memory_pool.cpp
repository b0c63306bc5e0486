#include "runtime/cpu/memory_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <ranges>
#include <vector>

#include "runtime/threads.h"

namespace plait {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

// Address space only: pages become resident when they are first used. Under a limit on address space, the first
// devices must leave some for the rest.
size_t segment_bytes() {
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  return std::min<size_t>(limit.rlim_cur / 512, size_t{1} << 30);
}

void* map_memory(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Segments {
  std::mutex mutex;
  std::vector<std::pair<const char*, const char*>> ranges;
  std::deque<MemoryPool> pools;
};

Segments& segments() {
  static auto& all = *new Segments;  // tensors are freed after static destructors have run
  return all;
}

thread_local MemoryPool* thread_pool = nullptr;

// Stands in for PyTorch's CPU allocator, which is the only way to reach the allocations inside ATen's kernels.
class RoutingAllocator final : public c10::Allocator {
 public:
  static void install() {
    static const bool installed = [] {
      previous = c10::GetCPUAllocator();
      c10::SetCPUAllocator(new RoutingAllocator, /*priority=*/1);
      return true;
    }();
    static_cast<void>(installed);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (thread_pool == nullptr || bytes == 0) return previous->allocate(bytes);
    void* data = thread_pool->allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr, "plait: a device ran out of memory for ", bytes, " bytes");
    return {data, data, &MemoryPool::release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      MemoryPool::is_pooled(data) ? MemoryPool::release(data) : previous->raw_deallocate(data);
    };
  }

  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }

 private:
  static inline c10::Allocator* previous = nullptr;
};

}  // namespace

// Stands in front of its data. Sizes include it.
struct alignas(kAlignment) MemoryPool::Block {
  MemoryPool* pool;
  size_t size;
  Block* before;
  bool is_last;
  bool is_free;
  size_t requested;

  char* start() { return reinterpret_cast<char*>(this); }
  Block* after() { return is_last ? nullptr : reinterpret_cast<Block*>(start() + size); }

  void absorb(Block* next) {
    size += next->size;
    is_last = next->is_last;
    if (!is_last) after()->before = this;
  }
};

void MemoryPool::drop_empty_segments() {
  for (auto entry = free_.begin(); entry != free_.end();) {
    const auto [size, block] = *entry;
    if (block->before != nullptr || !block->is_last) {
      ++entry;
      continue;
    }
    entry = free_.erase(entry);
    const std::scoped_lock lock(segments().mutex);
    std::erase(segments().ranges, std::pair<const char*, const char*>(block->start(), block->start() + size));
    munmap(block, size);
  }
}

MemoryPool::Block* MemoryPool::add_segment(size_t bytes) {
  drop_empty_segments();  // they have just proved too small
  size_t size = round_up(std::max(bytes, segment_bytes()), kHugePage);
  void* start = map_memory(size);
  if (start == nullptr) start = map_memory(size = round_up(bytes, kHugePage));
  if (start == nullptr) return nullptr;
  madvise(start, size, MADV_HUGEPAGE);
  auto* block = new (start) Block{this, size, nullptr, true, true, 0};
  const std::scoped_lock lock(segments().mutex);
  segments().ranges.emplace_back(block->start(), block->start() + size);
  return block;
}

void* MemoryPool::allocate(size_t bytes) {
  const size_t size = round_up(bytes, kAlignment) + sizeof(Block);
  const std::scoped_lock lock(mutex_);
  const auto fit = free_.lower_bound({size, nullptr});
  decltype(free_)::node_type entry = fit == free_.end() ? decltype(entry){} : free_.extract(fit);
  Block* block = entry ? entry.value().second : add_segment(size);
  if (block == nullptr) return nullptr;
  if (block->size > size + sizeof(Block)) {
    auto* rest = new (block->start() + size) Block{this, block->size - size, block, block->is_last, true, 0};
    if (!rest->is_last) rest->after()->before = rest;
    block->size = size;
    block->is_last = false;
    if (entry) {
      entry.value() = {rest->size, rest};
      free_.insert(std::move(entry));
    } else {
      free_.emplace(rest->size, rest);
    }
  }
  block->is_free = false;
  block->requested = bytes;
  in_use_ += bytes;
  peak_ = std::max(peak_, in_use_);
  return block + 1;
}

void MemoryPool::free(Block* block) {
  const std::scoped_lock lock(mutex_);
  in_use_ -= block->requested;
  block->is_free = true;
  if (Block* next = block->after(); next != nullptr && next->is_free) {
    free_.erase({next->size, next});
    block->absorb(next);
  }
  if (Block* previous = block->before; previous != nullptr && previous->is_free) {
    free_.erase({previous->size, previous});
    previous->absorb(block);
    block = previous;
  }
  free_.emplace(block->size, block);
}

void MemoryPool::release(void* data) {
  if (in_forked_child()) return;
  Block* block = static_cast<Block*>(data) - 1;
  block->pool->free(block);
}

bool MemoryPool::is_pooled(const void* data) {
  // A child's own raw allocations never come from a pool, and the lock may be held.
  if (in_forked_child()) return false;
  const std::scoped_lock lock(segments().mutex);
  return std::ranges::any_of(segments().ranges,
                             [&](const auto& range) { return range.first <= data && data < range.second; });
}

bool MemoryPool::has_room(size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [size, block] : free_ | std::views::reverse) {
    if (size >= bytes) return true;
    bytes -= size;
  }
  void* start = map_memory(bytes);
  return start != nullptr && munmap(start, bytes) == 0;
}

size_t MemoryPool::bytes_in_use() const {
  const std::scoped_lock lock(mutex_);
  return in_use_;
}

size_t MemoryPool::peak_bytes() const {
  const std::scoped_lock lock(mutex_);
  return peak_;
}

void MemoryPool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  peak_ = in_use_;
}

void MemoryPool::trim() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [size, block] : free_) {
    const auto address = reinterpret_cast<size_t>(block);
    const size_t skipped = round_up(address + sizeof(Block), kHugePage) - address;
    if (skipped < size) madvise(block->start() + skipped, (size - skipped) / kHugePage * kHugePage, MADV_DONTNEED);
  }
}

MemoryPool& new_memory_pool() {
  RoutingAllocator::install();
  const std::scoped_lock lock(segments().mutex);
  return segments().pools.emplace_back();
}

void allocate_this_threads_tensors_from(MemoryPool& pool) { thread_pool = &pool; }

}  // namespace plait
