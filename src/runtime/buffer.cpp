#include "runtime/buffer.h"

#include "runtime/pieces.h"

namespace plait {

at::Tensor Buffer::assemble(int64_t device, const std::function<at::Tensor(int64_t)>& fetch) const {
  const Sharding& sharding = placement->sharding;
  if (!sharding.is_tiled()) return shards[device];
  at::Tensor whole = shards[device].new_empty(type.shape);
  for (const Piece& piece : reshard_pieces(type.shape, sharding, Sharding::replicated(type.rank()), device)) {
    const int64_t holder = piece.peers[0];
    target_part(whole, piece).copy_(source_part(shards[holder].defined() ? shards[holder] : fetch(holder), piece));
  }
  return whole;
}

}  // namespace plait
