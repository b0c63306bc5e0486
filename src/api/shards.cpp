// The part of annotations.h that looks at shards.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/allclose.h>

#include "api/annotations.h"
#include "api/placement.h"
#include "api/runtime.h"
#include "base/message.h"
#include "compiler/compile.h"
#include "device/recorder.h"
#include "device/transfer.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

// What the compiler would make of a view of a tensor with this placement.
Sharding sharding_of_view(const TensorType& base, const PlacementPtr& placement, const ViewPlan& plan) {
  Graph graph;
  ValueId value = graph.add_input({base, std::make_shared<Placement>(placement->sharding)});
  for (const Chain* chain : {&plan.open, &plan.take, &plan.present}) {
    for (const Link& link : *chain) {
      const ValueId result = graph.add_value({link.recipe->results[0]->type});
      graph.nodes.push_back({link.recipe->call, {value}, {result}});
      value = result;
    }
  }
  graph.outputs = {value};
  const Graph program = compile(std::move(graph));
  return program.values[program.outputs[0]].sharding;
}

// The devices' own shards, if they are just what was asked for. Per-device tensors have no others.
std::vector<at::Tensor> held_shards(const at::Tensor& tensor, const Sharding& sharding) {
  const Recorder lock;
  const Content& content = cell_of(tensor).content();
  if (!content.value || !content.value->buffer || tensor.is_conj() || tensor.is_neg()) return {};
  std::vector<at::Tensor> shards = content.value->buffer->shards;
  if (content.value->per_device) {
    for (at::Tensor& shard : shards) shard = view_on_host(shard, *content.layout, tensor);
    return shards;
  }
  const bool same = has_layout(tensor, *content.layout) && content.value->buffer->placement->sharding == sharding;
  return same ? shards : std::vector<at::Tensor>{};
}

}  // namespace

std::optional<Sharding> sharding_of(const at::Tensor& tensor) {
  if (!is_plait(tensor)) return std::nullopt;
  Recorder recorder;
  const Content& content = cell_of(tensor).content();
  if (content.value && content.value->per_device) return std::nullopt;
  const bool is_whole_storage = content.layout && has_layout(tensor, *content.layout);
  PlacementPtr placement = content.annotation;
  if (const PlacementPtr own = Recorder::annotation_of(tensor); own && !(own->open && is_whole_storage)) {
    return own->sharding;
  }
  if (content.value && content.value->buffer) placement = content.value->buffer->placement;
  if (!placement) return std::nullopt;
  if (tensor.numel() == 0) return Sharding::replicated(tensor.dim());
  return plain(is_whole_storage ? placement->sharding
                                : sharding_of_view(content.layout->type, placement,
                                                   *recorder.views().plan(*content.layout, tensor)),
               tensor.sizes().vec());
}

std::vector<LocalShard> local_shards(const at::Tensor& tensor) {
  check_on_device(tensor, "local_shards");
  Engine::get().materialize(tensor);
  const Sharding sharding = sharding_of(tensor).value_or(Sharding::replicated(tensor.dim()));
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<at::Tensor> held = held_shards(tensor, sharding);
  const at::Tensor whole = held.empty() ? snapshot(tensor) : at::Tensor();
  std::vector<LocalShard> shards;
  for (int64_t device = 0; device < device_count(); ++device) {
    shards.push_back({held.empty() ? take_shard(whole, sharding, device) : snapshot(held[device]),
                      local_box(sharding, tensor.sizes().vec(), device), device,
                      replica_index(sharding, device, device_count())});
  }
  return shards;
}

at::Tensor from_local_shards(const std::vector<at::Tensor>& shards, const Mesh& mesh, const PartitionSpec& spec,
                             const Shape& shape) {
  const int64_t count = device_count();
  if (std::ssize(shards) != count) {
    refuse("from_local_shards: got ", counted(shards.size(), "shard", "shards"),
           ". Give one for each of this process's ", count, " devices, in the order of their ids.");
  }
  for (const int64_t size : shape) {
    if (size < 0) refuse("from_local_shards: the shape ", bracketed(shape), " has a negative size.");
  }
  const TensorType type{shape, from_torch(shards[0].scalar_type())};
  auto buffer = std::make_shared<Buffer>(type, placement_for(type, mesh, spec, false, "from_local_shards"));
  const Sharding& sharding = buffer->placement->sharding;
  for (int64_t device = 0; device < count; ++device) {
    const TensorType wanted{local_shape(sharding, shape, device), type.dtype};
    if (type_of(shards[device]) != wanted) {
      refuse("from_local_shards: with shape ", bracketed(shape), " and spec ", to_string(spec), ", device ", device,
             " holds ", to_string(wanted), ", but got ", to_string(type_of(shards[device])), ".");
    }
    buffer->shards.push_back(snapshot(shards[device]));
    const int64_t first = with_tile_index(remaining_axes(sharding.axes(), count), device, 0);
    if (first != device &&
        !at::allclose(snapshot(shards[first]), buffer->shards.back(), 0, 0, /*equal_nan=*/true)) {
      refuse("from_local_shards: with spec ", to_string(spec), ", devices ", first, " and ", device,
             " hold the same part, but their shards differ.");
    }
  }
  const LayoutPtr layout = contiguous_layout(type);
  auto value = std::make_shared<Lazy>(type_of(layout));
  value->buffer = buffer;
  at::Tensor tensor = new_tensor(layout, std::move(value));
  Recorder().annotate(tensor, buffer->placement, /*parameter=*/false);
  return tensor;
}

}  // namespace plait
