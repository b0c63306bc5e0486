#include "sharding/tiling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/message.h"
#include "sharding/exchange.h"

namespace plait {
namespace {

constexpr int64_t kDevices = 12;
const Axis kX{2, 2};
const Axis kY{1, 2};

Shape held(const Tiling& tiling, int64_t size, int64_t device) {
  Shape indices;
  for (const Range& range : local_ranges(tiling, size, device)) {
    for (int64_t i = range.start; i < range.stop; ++i) indices.push_back(i);
  }
  return indices;
}

// Spreads the digits of 12 devices over dimensions of these sizes.
std::vector<Tiling> random_tilings(std::mt19937& random, const Shape& sizes) {
  Axes digits = random() % 2 == 0 ? Axes{{6, 2}, {3, 2}, {1, 3}} : Axes{{4, 3}, {2, 2}, {1, 2}};
  std::ranges::shuffle(digits, random);
  std::vector<Axes> axes(sizes.size() + 1);
  for (const Axis& digit : digits) axes[random() % axes.size()].push_back(digit);
  axes.pop_back();
  return Sharding::of_axes(sizes, axes).dims;
}

Shape random_sizes(std::mt19937& random) {
  Shape sizes(1 + random() % 3);
  for (int64_t& size : sizes) size = static_cast<int64_t>(1 + random() % 8);
  return sizes;
}

TEST(Tiling, TilesAreRoundedUpAndClamped) {
  const Tiling five = canonical({{5, {kX, kY}}});
  EXPECT_EQ(held(five, 5, 1), (Shape{2, 3}));
  EXPECT_EQ(held(five, 5, 2), (Shape{4}));
  EXPECT_EQ(held(five, 5, 3), Shape{});
}

TEST(Tiling, UnevenTilesNeedNotNest) {
  EXPECT_FALSE(refines(canonical({{5, {kX, kY}}}), {{5, {kX}}}, 5));
  EXPECT_TRUE(refines(canonical({{7, {kX, kY}}}), {{7, {kX}}}, 7));
}

TEST(Tiling, AnAxisSplitsWithItsDimension) {
  EXPECT_EQ(split_dim({{8, {{1, 4}}}}, {2, 4}), (std::vector<Tiling>{{{2, {kX}}}, {{4, {kY}}}}));
}

TEST(Tiling, DroppingTheMajorAxisLeavesTheMinorOnesElements) {
  EXPECT_EQ(held(without(canonical({{8, {kX, kY}}}), {kX}), 8, 1), (Shape{2, 3, 6, 7}));
}

TEST(Tiling, MergingDimensionsMovesNothing) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const Shape sizes = random_sizes(random);
    const std::vector<Tiling> parts = random_tilings(random, sizes);
    const Tiling merged = merge_dims(parts, sizes);
    for (int64_t device = 0; device < kDevices; ++device) {
      Shape expected{0};
      for (size_t d = 0; d < sizes.size(); ++d) {
        Shape longer;
        for (const int64_t outer : expected) {
          for (const int64_t inner : held(parts[d], sizes[d], device)) longer.push_back(outer * sizes[d] + inner);
        }
        expected = longer;
      }
      ASSERT_EQ(held(merged, product(sizes), device), expected) << to_string(merged);
    }
    ASSERT_EQ(merge_dims(split_dim(merged, sizes), sizes), merged) << bracketed(sizes) << to_string(merged);
  }
}

TEST(Tiling, ExchangesAndRefinementAgreeWithTheElements) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    Shape sizes = random_sizes(random);
    const int64_t size = product(sizes);
    const Tiling from = merge_dims(random_tilings(random, sizes), sizes);
    std::ranges::shuffle(sizes, random);
    const Tiling to = merge_dims(random_tilings(random, sizes), sizes);
    for (int64_t device = 0; device < kDevices; ++device) {
      Shape received(local_size(to, size, device), -1);
      for (const Piece& piece : reshard_pieces({size}, {{from}}, {{to}}, device)) {
        ASSERT_TRUE(piece.peers[0] == device || !refines(to, from, size)) << to_string(from) << to_string(to);
        const Shape source = held(from, size, piece.peers[0]);
        const Span& span = piece.spans[0];
        for (int64_t i = 0; i < piece.elements(); ++i) {
          const auto [run, offset] = std::div(i, span.length);
          received.at(span.target + run * span.target_step + offset) =
              source.at(span.source + run * span.source_step + offset);
        }
      }
      ASSERT_EQ(received, held(to, size, device)) << to_string(from) << " to " << to_string(to);
    }
  }
}

}  // namespace
}  // namespace plait
