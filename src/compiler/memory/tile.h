// Chooses what to tile in time. Both take a fused program.
#pragma once

#include "compiler/memory/saving.h"
#include "compiler/target.h"

namespace plait {

// Tiles all that lies between a matmul with a very wide result, such as logits, and that result's last reader.
// Gives nothing if that would cost time: if the user keeps the logits, or if backward needs the loss itself.
std::optional<Rewritten> tile_losses(const Graph& program, const Target& target);

// The rows of the batch on a device.
int64_t local_batch(const Graph& program);

// Tiles the whole step along its batch, and where there are more tiles than rows, along its positions too. Without
// an op that needs all the tiles, such as batch norm, that is gradient accumulation. Each such op begins another
// loop. Gives nothing if there would be more than `most_loops` for a microbatch.
std::optional<Rewritten> tile_step(const Graph& program, int64_t tiles, int most_loops, const Target& target);

}  // namespace plait
