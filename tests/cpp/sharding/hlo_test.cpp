#include "sharding/hlo.h"

#include <gtest/gtest.h>

#include <random>

#include "sharding/mesh.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace plait {

TEST(Hlo, BothFormsParseToTheShardingsGrid) {
  const Mesh mesh = Mesh::of_sizes({{"a", 2}, {"b", 3}, {"c", 2}}, 12);
  const Sharding sharding = mesh.sharding({{"c"}, {}, {"a"}}, {4, 4, 4}, "test");
  EXPECT_EQ(to_hlo(sharding, 12), "{devices=[2,1,2,3]0,2,4,6,8,10,1,3,5,7,9,11 last_tile_dim_replicate}");
  const std::string iota_form = to_hlo_iota(sharding, 12).value_or("");
  EXPECT_EQ(iota_form, "{devices=[2,1,2,3]<=[6,2]T(1,0) last_tile_dim_replicate}");
  for (const std::string& text : {to_hlo(sharding, 12), iota_form}) {
    EXPECT_EQ(parse_hlo(text).tiles, (Shape{2, 1, 2}));
    EXPECT_EQ(parse_hlo(text).devices, tile_grid(sharding, 12).devices);
  }
}

TEST(Hlo, MutatedStringsAreParsedOrRefused) {
  const std::string alphabet = "{}[]()<=,T 0123459\xff";
  std::mt19937 random(0);
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text =
        trial % 2 == 0 ? "{devices=[2,2]0,1,2,3}" : "{devices=[2,4]<=[4,2]T(1,0) last_tile_dim_replicate}";
    for (int edit = 0; edit <= trial % 3; ++edit) {
      text.replace(random() % text.size(), random() % 2, random() % 3, alphabet[random() % alphabet.size()]);
    }
    ASSERT_NO_THROW(LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(text.data()), text.size())) << text;
  }
}

}  // namespace plait
