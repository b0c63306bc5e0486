#include "ir/view.h"

#include <gtest/gtest.h>

namespace plait {
namespace {

ViewPath decoded(const Shape& base, const Shape& sizes, const Shape& strides, int64_t offset) {
  return decode_view(base, contiguous_strides(base), sizes, strides, offset).value_or(ViewPath{});
}

TEST(View, ASliceThenATranspose) {
  const ViewPath path = decoded({4, 6}, {2, 4}, {1, 6}, 3);
  EXPECT_EQ(path.grid, (Shape{4, 6}));
  EXPECT_EQ(path.window, (Shape{4, 2}));
  EXPECT_EQ(path.starts, (Shape{0, 3}));
  EXPECT_EQ(path.order, (Shape{1, 0}));
}

TEST(View, ASliceThatIsThenSplitIntoHeads) {
  const ViewPath path = decoded({2, 5, 24}, {2, 5, 4, 2}, {120, 24, 2, 1}, 8);
  EXPECT_EQ(path.window, (Shape{2, 5, 8}));
  EXPECT_EQ(path.packed, (Shape{2, 5, 4, 2}));
}

TEST(View, ASelectLeavesTheOtherDimensionsWhole) {
  const ViewPath path = decoded({2, 5, 8}, {2, 8}, {40, 1}, 32);
  EXPECT_EQ(path.grid, (Shape{2, 5, 8}));
  EXPECT_EQ(path.window, (Shape{2, 1, 8}));
}

TEST(View, StepsAndRepeats) {
  const ViewPath path = decoded({3, 5}, {7, 3, 3}, {0, 5, 2}, 0);
  EXPECT_EQ(path.steps, (Shape{1, 2}));
  EXPECT_EQ(path.packed, (Shape{1, 3, 3}));
}

TEST(View, OverlappingWindowsDoNotDecode) { EXPECT_FALSE(decode_view({6}, {1}, {4, 3}, {1, 1}, 0)); }

}  // namespace
}  // namespace plait
