#include "sharding/mesh.h"

#include <gtest/gtest.h>

namespace plait {

TEST(Mesh, ShapesOverOneOrderShareTheirAxes) {
  const Mesh line = Mesh::of_sizes({{"all", 8}}, 8);
  const Mesh grid = Mesh::of_sizes({{"x", 2}, {"y", -1}}, 8);
  EXPECT_EQ(line.sharding({{"all"}}, {16}, "test"), grid.sharding({{"x", "y"}}, {16}, "test"));
  EXPECT_NE(line.sharding({{"all"}}, {16}, "test"), grid.sharding({{"y", "x"}}, {16}, "test"));
}

TEST(Mesh, HybridAxesCrossHostsOnlyByTheirDcnFactor) {
  EXPECT_EQ(Mesh::hybrid({1, 4}, {2, 1}, {}, 8, 4).device_ids(), iota(8));
  EXPECT_EQ(Mesh::hybrid({2, 2}, {1, 2}, {}, 8, 4).device_ids(), (Shape{0, 1, 4, 5, 2, 3, 6, 7}));
  EXPECT_THROW(Mesh::hybrid({8}, {1}, {}, 8, 4), std::invalid_argument);
}

TEST(Mesh, AFlattenedNameIsKnownToEveryViewThatHasItsAxes) {
  const Mesh mesh = Mesh::of_sizes({{"a", 2}, {"b", 2}, {"c", 2}}, 8);
  const Mesh view = mesh.view({"c", "a"});
  mesh.flatten({"a", "c"}, std::nullopt);
  EXPECT_EQ(view.view({"a_c"}).device_ids(), (Shape{0, 1, 4, 5}));
  EXPECT_FALSE(mesh.view({"a", "b"}).knows("a_c"));
}

}  // namespace plait
