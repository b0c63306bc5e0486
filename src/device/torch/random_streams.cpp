#include "device/torch/random_streams.h"

#include "base/cache.h"
#include "device/record/backward_lines.h"
#include "device/record/lazy.h"

namespace plait {
namespace {

thread_local std::optional<Variation> region;

// An activation checkpoint repeats a body's draws in the backward pass, where the body has ended.
Variation region_of(RandomCall call) {
  static auto& known = *new Cache<std::shared_ptr<Variation>>(1 << 16);
  const Key key{static_cast<int64_t>(call.seed), static_cast<int64_t>(call.call)};
  Variation& first = *known.insert(key, std::make_shared<Variation>());
  if (region || !in_backward()) first = region.value_or(Variation());
  return first;
}

}  // namespace

Variation shards_behind(const at::Tensor& tensor) {
  const Cell& cell = cell_of(tensor);
  return cell.content().value ? cell.content().value->shards : cell.made_like.value_or(Variation());
}

Variation streams_for(const at::Tensor& tensor, RandomCall call) {
  const Cell& cell = cell_of(tensor);
  if (!Variation::is_in_use || cell.parameter || cell.content().annotation) return {};
  const bool is_per_device = cell.content().value && cell.content().value->per_device;
  return is_per_device || cell.made_like ? shards_behind(tensor) : region_of(call);
}

std::optional<Variation> exchange_region(std::optional<Variation> arguments) {
  return std::exchange(region, std::move(arguments));
}

}  // namespace plait
