#include "runtime/buffer.h"

#include <ATen/EmptyTensor.h>

#include "runtime/dtype.h"
#include "runtime/pieces.h"

namespace plait {

at::Tensor Buffer::assemble(int64_t device, const std::function<at::Tensor(int64_t)>& fetch) const {
  const Sharding& sharding = constraint->sharding;
  if (sharding.is_replicated()) return shards[device].cpu();
  at::Tensor whole = at::detail::empty_cpu(type.shape, to_torch(type.dtype));
  for (const Piece& piece : reshard_pieces(type.shape, sharding, Sharding::replicated(type.rank()), device)) {
    const int64_t holder = piece.peers[0];
    reduce_into(target_part(whole, piece),
                source_part(shards[holder].defined() ? shards[holder] : fetch(holder), piece));
  }
  return whole;
}

}  // namespace plait
