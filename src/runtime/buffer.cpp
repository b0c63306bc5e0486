#include "runtime/buffer.h"

#include <ATen/EmptyTensor.h>

#include <mutex>

#include "runtime/dtype.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

std::mutex moving;

}  // namespace

at::Tensor Buffer::shard(int64_t device) const {
  const std::scoped_lock lock(moving);
  return shards[device];
}

void Buffer::replace_shard(int64_t device, at::Tensor moved) {
  const std::scoped_lock lock(moving);
  std::swap(shards[device], moved);
}

at::Tensor Buffer::assemble(int64_t device, const std::function<at::Tensor(int64_t)>& fetch) const {
  const Sharding& sharding = constraint->sharding;
  if (sharding.is_replicated()) return shard(device).cpu();
  at::Tensor whole = at::detail::empty_cpu(type.shape, to_torch(type.dtype));
  for (const Piece& piece : reshard_pieces(type.shape, sharding, Sharding::replicated(type.rank()), device)) {
    const int64_t holder = piece.peers[0];
    const at::Tensor local = shard(holder);
    reduce_into(target_part(whole, piece), source_part(local.defined() ? local : fetch(holder), piece));
  }
  return whole;
}

}  // namespace plait
