#include "runtime/cpu/memory_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <span>
#include <thread>

namespace plait {

TEST(MemoryPool, FreedNeighboursServeALargerBlock) {
  static MemoryPool pool;
  void* first = pool.allocate(1000);
  void* second = pool.allocate(1000);
  void* guard = pool.allocate(1);
  MemoryPool::release(first);
  std::thread(MemoryPool::release, second).join();
  EXPECT_EQ(pool.allocate(2000), first);
  EXPECT_EQ(pool.bytes_in_use(), 2001);
  EXPECT_TRUE(MemoryPool::is_pooled(guard));
  EXPECT_FALSE(MemoryPool::is_pooled(&pool));
  EXPECT_EQ(pool.allocate(size_t{1} << 60), nullptr);
}

TEST(MemoryPool, AnEmptySegmentThatIsOutgrownIsGivenBack) {
  static MemoryPool pool;
  constexpr size_t kGigabyte = size_t{1} << 30;
  MemoryPool::release(pool.allocate(1));
  char* const large = static_cast<char*>(pool.allocate(2 * kGigabyte - 64));
  MemoryPool::release(large);
  EXPECT_EQ(pool.allocate(1), large);  // the first segment would have been the better fit
}

TEST(MemoryPool, BlocksNeverOverlapAndSurviveATrim) {
  static MemoryPool pool;
  std::mt19937 random(0);
  std::vector<std::span<char>> blocks(40);
  for (int trial = 0; trial < 3000; ++trial) {
    const size_t index = random() % blocks.size();
    std::span<char>& block = blocks[index];
    ASSERT_EQ(std::ranges::count(block, static_cast<char>(index + 1)), std::ssize(block));
    if (!block.empty()) MemoryPool::release(block.data());
    const size_t bytes = 1 + random() % (trial % 100 == 0 ? 6'000'000 : 5000);
    block = {static_cast<char*>(pool.allocate(bytes)), bytes};
    std::ranges::fill(block, static_cast<char>(index + 1));
    if (trial % 50 == 0) pool.trim();
  }
}

}  // namespace plait
