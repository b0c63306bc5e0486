#include "plait/per_device.h"

#include <c10/core/GradMode.h>

#include "api/annotations.h"
#include "api/constraint.h"
#include "api/linear_op.h"
#include "base/message.h"
#include "device/record/recorder.h"
#include "device/torch/random_streams.h"
#include "ir/ops.h"

namespace plait {
namespace {

// Records an op of one operand whose result is per-device. `details` must decide its arguments.
at::Tensor per_device_op(Recorder& recorder, LazyPtr operand, const Call& call, const Shape& shape,
                         const Key& details, const Variation& variation) {
  const TensorType type{shape, operand->type->dtype};
  const SignaturePtr signature =
      recorder.signatures().own(call.op.c_str(), {operand->type.get()}, type, details, [&](Signature& made) {
        made.per_device = true;
        return call;
      });
  const LazyPtr result = recorder.apply(signature, {std::move(operand)});
  result->variation = result->shards = variation;
  return new_tensor(signature->results[0], result);
}

Variation varying_along(const Axes& axes) {
  return {global_runtime_device_count(), [&](int64_t device) { return Key{tile_index(axes, device)}; }};
}

Axes omitted_axes(const Constraint& constraint) {
  return remaining_axes(constraint.sharding.tiled_axes(), global_runtime_device_count());
}

at::Tensor put_together(const at::Tensor& tensor, const Constraint& constraint, const Shape& shape,
                        bool sums_replicas);

// The two directions are each other's transposes: copying to the replicas, and summing over them.
at::Tensor taken_apart(const at::Tensor& tensor, const Constraint& constraint) {
  const Shape shape = tensor.sizes().vec();
  const auto forward = [&](const at::Tensor& input) {
    Call call = ops::unary(ops::kToPerDevice);
    call.set("size", LocalSizes{shape, constraint.sharding});
    Key details;
    append_key(details, constraint);
    const Variation variation = varying_along(constraint.sharding.tiled_axes());
    Recorder recorder;
    LazyPtr placed = recorder.constrain(recorder.read(input), std::make_shared<Constraint>(constraint));
    return per_device_op(recorder, std::move(placed), call, local_shape(constraint.sharding, shape, 0), details,
                         variation);
  };
  return apply_linear(tensor, forward,
                      [=](const at::Tensor& gradient) { return put_together(gradient, constraint, shape, true); });
}

at::Tensor put_together(const at::Tensor& tensor, const Constraint& constraint, const Shape& shape,
                        bool sums_replicas) {
  const auto forward = [&](const at::Tensor& input) {
    auto made = std::make_shared<Constraint>(constraint);
    if (sums_replicas) made->sharding.partial = omitted_axes(constraint);
    made->open = sums_replicas;
    Key details;
    append_key(details, *made);
    Recorder recorder;
    const TensorType local = type_of(input);
    const SignaturePtr signature =
        recorder.signatures().own(ops::kFromPerDevice, {&local}, {shape, local.dtype}, details, [&](Signature& r) {
          r.constraint = made;
          r.per_device = false;
          return ops::unary(ops::kFromPerDevice);
        });
    at::Tensor result = new_tensor(signature->results[0], recorder.apply(signature, {recorder.read(input)}));
    if (!sums_replicas) recorder.annotate(result, made, /*parameter=*/false);
    return result;
  };
  const int64_t shares = sums_replicas ? 1 : tile_count(omitted_axes(constraint));
  return apply_linear(tensor, forward, [=](const at::Tensor& gradient) {
    const at::Tensor local = taken_apart(gradient, constraint);
    return shares == 1 ? local : local.div(shares);
  });
}

Variation variation_of(const at::Tensor& tensor) {
  const Recorder lock;
  const LazyPtr& value = cell_of(tensor).content().value;
  return value && tensor.numel() > 0 ? value->variation : Variation();
}

void check_replicas(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec, const Axes& omitted,
                    const std::string& caller) {
  const Variation variation = variation_of(tensor);
  if (!variation.varies_along(omitted)) return;
  std::vector<std::string> names;
  for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
    if (variation.varies_along(shared_axes(mesh.axes({a}, caller), omitted)))
      names.push_back(mesh.names().empty() ? std::to_string(a) : concat("'", mesh.names()[a], "'"));
  }
  refuse(caller, ": the result of shape ", tensor.sizes(), " varies along ",
         names.empty() ? "the devices outside the mesh's axes" : join(names), ", which its spec ", to_string(spec),
         " omits. Combine the devices' values with all_reduce or all_gather, or name the axis in the spec.");
}

void check_per_device(const at::Tensor& value, const std::string& caller) {
  check_on_device(value, caller);
  if (is_per_device(value)) return;
  refuse(caller,
         ": got a whole tensor, but collectives work on per-device tensors. Call it inside plait.shard_map. "
         "Outside, write the model as for one device: plait inserts the collectives.");
}

at::Tensor record_exchange(const at::Tensor& input, const Collective& collective, const Shape& shape) {
  Key details;
  append_key(details, collective);
  const int64_t devices = global_runtime_device_count();
  Recorder recorder;
  const LazyPtr operand = recorder.read(input);
  return per_device_op(recorder, operand, collective_call(ops::kExchange, collective), shape, details,
                       operand->variation.after(collective, devices));
}

at::Tensor exchange_in(const Groups& groups, const at::Tensor& value, GroupExchange exchange,
                       Reduction reduction = Reduction::sum) {
  const auto forward = [&](const at::Tensor& input) {
    return record_exchange(input, group_collective(groups, exchange, reduction),
                           exchange.result_shape(input.sizes().vec(), std::ssize(groups[0])));
  };
  return apply_linear(value, forward, [=](const at::Tensor& gradient) {
    return exchange_in(groups, gradient, {exchange.concat_dim, exchange.split_dim});
  });
}

Reduction parse_reduction(const std::string& name, const at::Tensor& value, const std::string& caller) {
  for (const Reduction reduction : {Reduction::sum, Reduction::product, Reduction::max, Reduction::min,
                                    Reduction::logical_and, Reduction::logical_or}) {
    if (name != to_string(reduction)) continue;
    const bool by_bits = reduction == Reduction::logical_and || reduction == Reduction::logical_or;
    const bool by_order = reduction == Reduction::max || reduction == Reduction::min;
    TORCH_CHECK_TYPE(!by_bits || at::isIntegralType(value.scalar_type(), true), caller, ": '", name,
                     "' needs bool or integers, but got ", value.scalar_type(), ".");
    TORCH_CHECK_TYPE(!by_order || !value.is_complex(), caller, ": complex numbers have no '", name, "'.");
    return reduction;
  }
  refuse(caller, ": reduce_type must be 'sum', 'mul', 'min', 'max', 'and' or 'or', but got '", name, "'.");
}

at::Tensor reduced(const Groups& groups, const at::Tensor& value, int64_t split_dim, Reduction reduction,
                   double scale) {
  at::Tensor result;
  if (reduction == Reduction::sum || !(value.requires_grad() && c10::GradMode::is_enabled())) {
    result = exchange_in(groups, value, {split_dim, -1}, reduction);
  } else {
    // The gradient of any other reduction needs each member's value.
    const at::Tensor all = exchange_in(groups, value.unsqueeze(0), {split_dim < 0 ? -1 : split_dim + 1, 0});
    if (reduction == Reduction::product) {
      // Not `prod`, whose gradient reads the values to look for zeros.
      for (const at::Tensor& factor : all.unbind(0)) result = result.defined() ? result.mul(factor) : factor;
    } else {
      result = reduction == Reduction::max ? all.amax(0) : all.amin(0);
    }
  }
  if (scale == 1) return result;
  const bool is_integer = at::isIntegralType(value.scalar_type(), true);
  return (is_integer ? result.to(at::kDouble) : result).mul(scale).to(value.scalar_type());
}

int64_t checked_dim(const at::Tensor& value, int64_t dim, const std::string& caller) {
  if (dim < -value.dim() || dim >= value.dim()) {
    refuse(caller, ": the tensor of shape ", value.sizes(), " has no dimension ", dim, ".");
  }
  return dim < 0 ? dim + value.dim() : dim;
}

void check_parts(const at::Tensor& value, int64_t dim, int64_t count, const Groups& groups,
                 const std::string& caller) {
  if (count != std::ssize(groups[0])) {
    refuse(caller, ": asked for ", count, " parts, but each group has ", groups[0].size(), " devices. Give ",
           groups[0].size(), ".");
  }
  if (value.size(dim) % count != 0) {
    refuse(caller, ": dimension ", dim, " of shape ", value.sizes(), " does not split into ", count,
           " equal parts.");
  }
}

Groups checked_groups(const at::Tensor& value, const Groups& groups, const std::string& caller) {
  check_per_device(value, caller);
  if (groups.empty()) return {iota(global_runtime_device_count())};
  check_groups(groups, global_runtime_device_count(), caller);
  return groups;
}

at::Tensor send(const at::Tensor& value, const Shape& sources, const Shape& targets) {
  const auto forward = [&](const at::Tensor& input) {
    return record_exchange(input, {.kind = Collective::Kind::collective_permute, .sources = sources},
                           input.sizes().vec());
  };
  return apply_linear(value, forward, [=](const at::Tensor& gradient) { return send(gradient, targets, sources); });
}

}  // namespace

bool is_per_device(const at::Tensor& tensor) {
  if (!is_plait(tensor)) return false;
  const Recorder lock;
  const LazyPtr& value = cell_of(tensor).content().value;
  return value && value->per_device;
}

at::Tensor enable_manual_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                  const std::string& caller) {
  check_on_device(tensor, caller);
  if (is_per_device(tensor))
    refuse(caller, ": the tensor is per-device already. Per-device code cannot be nested.");
  const ConstraintPtr constraint =
      constraint_for(type_of(tensor), mesh, spec, tensor.requires_grad() && tensor.is_leaf(), caller);
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const int64_t tiles = tile_count(axes_of(constraint->sharding.dims[d]));
    if (tensor.size(d) % tiles == 0) continue;
    refuse(caller, ": spec ", to_string(spec), " splits dimension ", d, " of shape ", tensor.sizes(), " into ",
           tiles, " unequal parts, but every device must get the same shape. Pad it to a multiple of ", tiles, ".");
  }
  return taken_apart(tensor, *constraint);
}

at::Tensor disable_manual_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                   const std::optional<Shape>& full_shape, const std::string& caller) {
  check_on_device(tensor, caller);
  TensorType type = type_of(tensor);
  const std::vector<Axes> axes = mesh.axes(spec, type.shape, caller);
  for (size_t d = 0; d < axes.size(); ++d) type.shape[d] *= tile_count(axes[d]);
  if (full_shape && *full_shape != type.shape) {
    refuse(caller, ": shards of shape ", tensor.sizes(), " with spec ", to_string(spec), " make ",
           bracketed(type.shape), ", but full_shape is ", bracketed(*full_shape), ".");
  }
  const ConstraintPtr constraint = constraint_for(type, mesh, spec, false, caller);
  check_replicas(tensor, mesh, spec, omitted_axes(*constraint), caller);
  const Constraint whole{Sharding::replicated(tensor.dim())};
  return put_together(is_per_device(tensor) ? tensor : taken_apart(tensor, whole), *constraint, type.shape,
                      /*sums_replicas=*/false);
}

PerDeviceRegion::PerDeviceRegion(const std::vector<at::Tensor>& arguments) {
  Variation all;
  for (const at::Tensor& argument : arguments) all = all | variation_of(argument);
  leave_ = [outer = exchange_region(all)] { exchange_region(outer); };
}

DeviceGroups::DeviceGroups(const Mesh& mesh, const AxisList& axes, const std::string& caller)
    : Groups(groups_along(mesh.axes(axes, caller), global_runtime_device_count())) {}

at::Tensor all_gather(const at::Tensor& value, int64_t dim, const DeviceGroups& given) {
  const Groups groups = checked_groups(value, given, "all_gather");
  const at::Tensor rows = value.dim() == 0 ? value.unsqueeze(0) : value;
  return exchange_in(groups, rows, {-1, checked_dim(rows, dim, "all_gather")});
}

at::Tensor all_reduce(const std::string& reduction, const at::Tensor& value, double scale,
                      const DeviceGroups& given) {
  const Groups groups = checked_groups(value, given, "all_reduce");
  return reduced(groups, value, -1, parse_reduction(reduction, value, "all_reduce"), scale);
}

at::Tensor reduce_scatter(const std::string& reduction, const at::Tensor& value, double scale, int64_t dim,
                          int64_t shard_count, const DeviceGroups& given) {
  const std::string caller = "reduce_scatter";
  const Groups groups = checked_groups(value, given, caller);
  dim = checked_dim(value, dim, caller);
  check_parts(value, dim, shard_count, groups, caller);
  return reduced(groups, value, dim, parse_reduction(reduction, value, caller), scale);
}

at::Tensor all_to_all(const at::Tensor& value, int64_t split_dim, int64_t concat_dim, int64_t split_count,
                      const DeviceGroups& given) {
  const std::string caller = "all_to_all";
  const Groups groups = checked_groups(value, given, caller);
  split_dim = checked_dim(value, split_dim, caller);
  check_parts(value, split_dim, split_count, groups, caller);
  return exchange_in(groups, value, {split_dim, checked_dim(value, concat_dim, caller)});
}

at::Tensor collective_permute(const at::Tensor& value, const std::vector<std::pair<int64_t, int64_t>>& pairs) {
  check_per_device(value, "collective_permute");
  const int64_t count = global_runtime_device_count();
  Shape sources(count, -1);
  Shape targets(count, -1);
  for (const auto& [source, target] : pairs) {
    if (std::min(source, target) < 0 || std::max(source, target) >= count) {
      refuse("collective_permute: the pair (", source, ", ", target, ") must name devices from 0 to ", count - 1,
             ".");
    }
    if (targets[source] >= 0 || sources[target] >= 0) {
      refuse("collective_permute: the pair (", source, ", ", target,
             ") repeats a source or a target. Each device "
             "sends at most once, and receives at most once.");
    }
    targets[source] = target;
    sources[target] = source;
  }
  return send(value, sources, targets);
}

at::Tensor axis_index(const Mesh& mesh, const AxisList& axes) {
  const Axes digits = mesh.axes(axes, "axis_index");
  Shape values = iota(global_runtime_device_count());
  for (int64_t& value : values) value = tile_index(digits, value);
  const Variation variation = varying_along(digits);
  Recorder recorder;
  const SignaturePtr signature =
      recorder.signatures().own(ops::kDeviceConstant, {}, {{}, DType::int64}, values, [&](Signature& made) {
        made.per_device = true;
        return Call{ops::kDeviceConstant, {{"values", values}}};
      });
  const LazyPtr index = recorder.apply(signature, {});
  index->variation = index->shards = variation;
  return new_tensor(signature->results[0], index);
}

}  // namespace plait
