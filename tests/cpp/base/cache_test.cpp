#include "base/cache.h"

#include <gtest/gtest.h>

namespace plait {

TEST(Cache, EvictsWhatWasUsedLongestAgo) {
  Cache<int> cache(3);
  cache.insert({1}, 10);
  cache.insert({1, 0}, 20);
  EXPECT_EQ(*cache.find({1}), 10);
  cache.insert({3}, 30, /*cost=*/2);
  EXPECT_EQ(cache.find({1, 0}), nullptr);
  EXPECT_NE(cache.find({1}), nullptr);
  EXPECT_EQ(cache.insert({4}, 40, /*cost=*/9), 40);
  EXPECT_EQ(cache.size(), 1);
}

}  // namespace plait
