// The GPUs' memory, and the host's pinned memory.
//
// A device address is one that no processor maps, so the host cannot read through it. Its high bits number the
// allocation, and its low bits leave 32 GiB on either side of the start, so a stray index stays with its
// allocation.
#pragma once

#include <memory>

#include "timeline.h"

namespace mock {

constexpr int kOffsetBits = 36;
constexpr uint64_t kDeviceBit = uint64_t{1} << 62;
// Aligned as PyTorch's allocator promises, and no better.
constexpr int64_t kAllocationUnit = 512;
constexpr uint64_t kStartOffset = (uint64_t{1} << (kOffsetBits - 1)) + kAllocationUnit;

struct Allocation {
  uint64_t address;
  int64_t bytes;
  // It goes on to the end of the last vector.
  std::unique_ptr<char, void (*)(void*)> memory;
  int gpu;
  Usage usage;
};

struct MemoryUse {
  int64_t current = 0;
  int64_t peak = 0;
};

// On the stream's GPU. Unless it is huge, it reads as NaN in every floating dtype and as a large number otherwise.
Allocation* allocate(int64_t bytes, StreamId owner);
void release(void* allocation);
// Null if it has been freed.
std::shared_ptr<Allocation> allocation_at(uint64_t address);
MemoryUse memory_use(int gpu);
void reset_peak(int gpu);

void* allocate_pinned(int64_t bytes);
void release_pinned(void* memory);
bool is_pinned(uint64_t address, int64_t bytes);

}  // namespace mock
