// The device's random stream. Its whole state is a seed and the number of calls made since seeding.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace plait {

struct RandomCall {
  uint64_t seed;
  uint64_t call;
};

at::Generator new_generator(uint64_t seed = c10::default_rng_seed_val);
const at::Generator& default_generator();

// Takes the next call of the given generator, or of the default one.
RandomCall next_random_call(const std::optional<at::Generator>& generator);
// A CPU generator seeded by that, for the ops that run on the host.
at::Generator host_generator(const std::optional<at::Generator>& generator);

}  // namespace plait
