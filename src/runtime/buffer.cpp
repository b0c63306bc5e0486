#include "runtime/buffer.h"

#include "runtime/pieces.h"

namespace plait {

at::Tensor Buffer::assemble() const {
  const Sharding& sharding = placement->sharding;
  if (!sharding.is_tiled()) return shards[0];
  at::Tensor whole = shards[0].new_empty(type.shape);
  for (const Piece& piece : reshard_pieces(type.shape, sharding, Sharding::replicated(type.rank()), 0)) {
    target_part(whole, piece).copy_(source_part(shards[piece.peers[0]], piece));
  }
  return whole;
}

}  // namespace plait
