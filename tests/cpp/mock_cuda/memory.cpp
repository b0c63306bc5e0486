#include "memory.h"

#include <bit>
#include <unordered_map>

namespace mock {
namespace {

constexpr int64_t kWidestVector = 64;
// Beyond this, pages that no kernel touches cost nothing.
constexpr int64_t kMaxPoisonedBytes = 1 << 30;
constexpr uint16_t kPoison = 0x7fff;

struct Heap {
  std::mutex mutex;
  uint64_t count = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Allocation>> by_number;
  std::array<MemoryUse, kGpus> uses;
  // From each end to its start.
  std::map<uint64_t, uint64_t> pinned;
};
Heap& heap = *new Heap;

int64_t rounded_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

char* poisoned(int64_t bytes) {
  const int64_t padded = rounded_up(std::max<int64_t>(bytes, 1), kWidestVector);
  void* memory = std::aligned_alloc(kWidestVector, padded);
  if (memory == nullptr) throw std::bad_alloc();
  if (bytes <= kMaxPoisonedBytes) std::fill_n(static_cast<uint16_t*>(memory), padded / 2, kPoison);
  return static_cast<char*>(memory);
}

}  // namespace

Allocation* allocate(int64_t bytes, StreamId owner) {
  const auto allocation = std::make_shared<Allocation>(
      Allocation{0, bytes, {poisoned(bytes), &std::free}, static_cast<int>(owner % kGpus), {owner}});
  const std::scoped_lock lock(heap.mutex);
  do {
    allocation->address = kDeviceBit | (++heap.count << kOffsetBits) % kDeviceBit | kStartOffset;
  } while (!heap.by_number.emplace(allocation->address >> kOffsetBits, allocation).second);
  MemoryUse& use = heap.uses.at(allocation->gpu);
  use.current += rounded_up(bytes, kAllocationUnit);
  use.peak = std::max(use.peak, use.current);
  return allocation.get();
}

void release(void* allocation) {
  Allocation& freed = *static_cast<Allocation*>(allocation);
  timeline.free(freed.usage);
  const std::scoped_lock lock(heap.mutex);
  heap.uses.at(freed.gpu).current -= rounded_up(freed.bytes, kAllocationUnit);
  heap.by_number.erase(freed.address >> kOffsetBits);
}

std::shared_ptr<Allocation> allocation_at(uint64_t address) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.by_number.find(address >> kOffsetBits);
  return found == heap.by_number.end() ? nullptr : found->second;
}

MemoryUse memory_use(int gpu) {
  const std::scoped_lock lock(heap.mutex);
  return heap.uses.at(gpu);
}

void reset_peak(int gpu) {
  const std::scoped_lock lock(heap.mutex);
  heap.uses.at(gpu).peak = heap.uses.at(gpu).current;
}

void* allocate_pinned(int64_t bytes) {
  void* memory = poisoned(bytes);
  const auto start = std::bit_cast<uint64_t>(memory);
  const std::scoped_lock lock(heap.mutex);
  heap.pinned[start + std::max<int64_t>(bytes, 1)] = start;
  return memory;
}

void release_pinned(void* memory) {
  const std::scoped_lock lock(heap.mutex);
  heap.pinned.erase(heap.pinned.upper_bound(std::bit_cast<uint64_t>(memory)));
  std::free(memory);
}

bool is_pinned(uint64_t address, int64_t bytes) {
  const std::scoped_lock lock(heap.mutex);
  const auto found = heap.pinned.upper_bound(address);
  return found != heap.pinned.end() && found->second <= address && address + bytes <= found->first;
}

}  // namespace mock
