// The part of plait/sharding.h and annotations.h that looks at shards.
#include <ATen/core/LegacyTypeDispatch.h>

#include "api/annotations.h"
#include "api/constraint.h"
#include "api/runtime.h"
#include "base/message.h"
#include "compiler/compile.h"
#include "device/record/fingerprint.h"
#include "device/record/recorder.h"
#include "device/torch/transfer.h"
#include "runtime/pieces.h"
#include "sharding/hlo.h"

namespace plait {
namespace {

// What the compiler would make of a view of a tensor with this constraint.
Sharding sharding_of_view(const TensorType& base, const ConstraintPtr& constraint, const ViewPlan& plan) {
  Graph graph;
  ValueId value = graph.add_input({base, std::make_shared<Constraint>(constraint->sharding)});
  for (const Chain* chain : {&plan.open, &plan.take, &plan.present}) {
    for (const Link& link : *chain) {
      const ValueId result = graph.add_value({link.signature->results[0]->type});
      graph.nodes.push_back({link.signature->call, {value}, {result}});
      value = result;
    }
  }
  graph.outputs = {value};
  const Graph program = distribute(std::move(graph));
  return program.values[program.outputs[0]].sharding;
}

// The devices' own shards, if they are just what was asked for. Per-device tensors have no others.
std::vector<at::Tensor> held_shards(const at::Tensor& tensor, const Sharding& sharding) {
  const Recorder lock;
  const Content& content = cell_of(tensor).content();
  if (!content.value || !content.value->buffer || tensor.is_conj() || tensor.is_neg()) return {};
  std::vector<at::Tensor> shards(topology().device_count());
  for (const int64_t device : topology().local_devices()) shards[device] = content.value->buffer->shard(device);
  if (content.value->per_device) {
    for (const int64_t device : Engine::get().topology().local_devices())
      shards[device] = view_on_host(shards[device].cpu(), *content.layout, tensor);
    return shards;
  }
  const bool same = has_layout(tensor, *content.layout) && content.value->buffer->constraint->sharding == sharding;
  return same ? shards : std::vector<at::Tensor>{};
}

// `shards` are private copies, by local device. Those of other stages are undefined.
at::Tensor tensor_of_shards(const TensorType& type, const ConstraintPtr& constraint,
                            std::vector<at::Tensor> shards) {
  const Topology& devices = topology();
  auto buffer = std::make_shared<Buffer>(type, constraint, std::vector<at::Tensor>(devices.device_count()));
  const LayoutPtr layout = contiguous_layout(type);
  auto value = std::make_shared<Lazy>(type_of(layout));
  if (devices.process_count > 1) {
    // The fingerprint of a replicated tensor covers its data. The replicas of a split one are compared shard by
    // shard.
    if (constraint->sharding.is_replicated()) value->fingerprint = hash_of(shards[0]);
    for (size_t i = 0; !constraint->sharding.is_replicated() && i < shards.size(); ++i)
      buffer->shard_hashes.push_back(shards[i].defined() ? static_cast<int64_t>(hash_of(shards[i])) : 0);
  }
  for (int64_t i = 0; i < devices.local_count; ++i) {
    if (shards[i].defined())
      buffer->shards[devices.first_device() + i] =
          Engine::get().runtime().backend().stream(i).upload_now(shards[i]);
  }
  value->buffer = std::move(buffer);
  Engine::get().count_resident(value);
  at::Tensor tensor = new_tensor(layout, std::move(value));
  Recorder().annotate(tensor, constraint, /*parameter=*/false);
  return tensor;
}

}  // namespace

std::optional<Sharding> sharding_of(const at::Tensor& tensor) {
  if (!is_plait(tensor)) return std::nullopt;
  Recorder recorder;
  const Content& content = cell_of(tensor).content();
  if (content.value && content.value->per_device) return std::nullopt;
  const bool is_whole_storage = content.layout && has_layout(tensor, *content.layout);
  ConstraintPtr constraint = content.annotation;
  if (const ConstraintPtr own = Recorder::annotation_of(tensor); own && !(own->open && is_whole_storage)) {
    return own->sharding;
  }
  if (content.value && content.value->buffer) constraint = content.value->buffer->constraint;
  if (!constraint) return std::nullopt;
  if (tensor.numel() == 0) return Sharding::replicated(tensor.dim());
  return plain(is_whole_storage ? constraint->sharding
                                : sharding_of_view(content.layout->type, constraint,
                                                   *recorder.views().plan(*content.layout, tensor)),
               tensor.sizes().vec());
}

std::string to_hlo(const Sharding& sharding) { return to_hlo(sharding, global_runtime_device_count()); }

std::vector<LocalShard> local_shards(const at::Tensor& tensor, ShardData wanted) {
  check_on_device(tensor, "local_shards");
  Engine::get().materialize(tensor);
  const Sharding sharding = sharding_of(tensor).value_or(Sharding::replicated(tensor.dim()));
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<at::Tensor> held = held_shards(tensor, sharding);
  at::Tensor whole;
  std::vector<LocalShard> shards;
  for (const int64_t device : topology().local_devices()) {
    if (!sharding.stage.has(device)) continue;
    LocalShard& shard = shards.emplace_back(at::Tensor(), local_box(sharding, tensor.sizes().vec(), device), device,
                                            replica_index(sharding, device, global_runtime_device_count()));
    if (wanted == ShardData::none || (wanted == ShardData::first_replicas && shard.replica_id > 0)) continue;
    if (held.empty() && !whole.defined()) whole = snapshot(tensor);
    shard.data = held.empty() ? take_shard(whole, sharding, device) : snapshot(held[device]);
  }
  return shards;
}

at::Tensor from_local_shards(const std::vector<at::Tensor>& shards, const Mesh& mesh, const PartitionSpec& spec,
                             const Shape& shape) {
  const Topology& devices = topology();
  if (std::ssize(shards) != devices.local_count) {
    refuse("from_local_shards: got ", counted(shards.size(), "shard", "shards"),
           ". Give one for each of this process's ", devices.local_count, " devices, in the order of their ids.");
  }
  for (const int64_t size : shape) {
    if (size < 0) refuse("from_local_shards: the shape ", bracketed(shape), " has a negative size.");
  }
  const TensorType type{shape, from_torch(shards[0].scalar_type())};
  const ConstraintPtr constraint = constraint_for(type, mesh, spec, false, "from_local_shards");
  std::vector<at::Tensor> copies;
  std::map<int64_t, int64_t> holder_of_tile;
  for (const int64_t device : devices.local_devices()) {
    const at::Tensor& given = shards[copies.size()];
    const TensorType wanted{local_shape(constraint->sharding, shape, device), type.dtype};
    if (type_of(given) != wanted) {
      refuse("from_local_shards: with shape ", bracketed(shape), " and spec ", to_string(spec), ", device ", device,
             " holds ", to_string(wanted), ", but got ", to_string(type_of(given)), ".");
    }
    copies.push_back(snapshot(given));
    const int64_t first =
        holder_of_tile.try_emplace(tile_index(constraint->sharding.axes(), device), device).first->second;
    if (first != device && hash_of(copies[first - devices.first_device()]) != hash_of(copies.back())) {
      refuse("from_local_shards: with spec ", to_string(spec), ", devices ", first, " and ", device,
             " hold the same part, but their shards differ.");
    }
  }
  const at::Tensor tensor = tensor_of_shards(type, constraint, std::move(copies));
  Recorder().introduce_to_peers(tensor);
  return tensor;
}

void write_local_shards(const at::Tensor& tensor, const std::vector<at::Tensor>& shards) {
  const Sharding sharding = sharding_of(tensor).value_or(Sharding::replicated(tensor.dim()));
  if (sharding.is_replicated()) return copy(tensor, shards.at(0));
  std::vector<at::Tensor> copies;
  size_t next = 0;
  for (const int64_t device : topology().local_devices()) {
    at::Tensor& own = copies.emplace_back();
    if (!sharding.stage.has(device)) continue;
    own = snapshot(shards.at(next++));
    PLAIT_ASSERT(own.sizes().equals(local_shape(sharding, tensor.sizes().vec(), device)) &&
                 own.dtype() == tensor.dtype());
  }
  copy(tensor, tensor_of_shards(type_of(tensor), std::make_shared<Constraint>(sharding), std::move(copies)));
  Recorder().introduce_to_peers(tensor);
}

at::Tensor from_minibatch(const at::Tensor& rows, const Mesh& mesh, const PartitionSpec& spec) {
  const std::string caller = "ShardingSpec with minibatch";
  const Topology& devices = topology();
  TensorType type = type_of(rows);
  std::vector<Axes> axes = mesh.axes(spec, type.shape, caller);
  const Axes batch = axes.empty() ? Axes{} : std::exchange(axes[0], {});
  std::map<int64_t, int64_t> place_of_tile;
  for (const int64_t device : devices.local_devices()) place_of_tile[tile_index(batch, device)] = 0;
  int64_t own_tiles = 0;
  for (auto& [tile, place] : place_of_tile) place = own_tiles++;
  if (own_tiles == tile_count(batch)) return mark_sharding(rows.to(device()), mesh, spec, /*parameter=*/false);
  if (type.shape[0] % own_tiles != 0) {
    refuse(caller, ": this process brings ", type.shape[0], " rows for the ", own_tiles,
           " parts of the batch that its devices hold. "
           "Bring a multiple of ",
           own_tiles, ", as with DataLoader(drop_last=True).");
  }
  const int64_t tile_rows = type.shape[0] / own_tiles;
  const at::Tensor host = snapshot(rows);
  std::vector<at::Tensor> shards;
  for (const int64_t device : devices.local_devices()) {
    const at::Tensor tile = host.narrow(0, place_of_tile[tile_index(batch, device)] * tile_rows, tile_rows);
    shards.push_back(take_shard(tile, Sharding::of_axes(tile.sizes().vec(), axes), device));
  }
  type.shape[0] = tile_rows * tile_count(batch);
  return tensor_of_shards(type, constraint_for(type, mesh, spec, false, caller), std::move(shards));
}

}  // namespace plait
