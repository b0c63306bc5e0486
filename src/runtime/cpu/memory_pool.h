// One CPU device's memory. Freed blocks merge with their neighbours and are handed out again by best fit, so a
// warm step takes no page faults, and shapes that vary do not make the pool grow.
#pragma once

#include <cstddef>
#include <mutex>
#include <set>
#include <utility>

namespace plait {

// A pool must outlive its blocks.
class MemoryPool {
 public:
  // Aligned to 64 bytes. Gives null if the system has no more.
  void* allocate(size_t bytes);
  // From any thread.
  static void release(void* data);
  static bool is_pooled(const void* data);

  // Whether its free blocks and the system together could give that much more.
  bool has_room(size_t bytes) const;
  size_t bytes_in_use() const;
  size_t peak_bytes() const;
  void reset_peak();
  // Returns the pages of free blocks to the system.
  void trim();

 private:
  struct Block;

  void drop_empty_segments();
  Block* add_segment(size_t bytes);
  void free(Block* block);

  mutable std::mutex mutex_;
  std::set<std::pair<size_t, Block*>> free_;
  size_t in_use_ = 0;
  size_t peak_ = 0;
};

// One that is never destroyed, since tensors may outlive whatever made them.
MemoryPool& new_memory_pool();

// From now on, the CPU tensors that this thread makes come from `pool`, which is one of those. Other threads are
// not affected.
void allocate_this_threads_tensors_from(MemoryPool& pool);

}  // namespace plait
