#include "api/annotations.h"

#include <algorithm>

#include "api/constraint.h"
#include "api/linear_op.h"
#include "api/roles.h"
#include "base/message.h"
#include "device/record/recorder.h"
#include "plait/fsdp.h"
#include "plait/per_device.h"

namespace plait {
namespace {

at::Tensor annotated_both_ways(const at::Tensor& tensor, const ConstraintPtr& constraint, bool parameter) {
  const auto forward = [&](const at::Tensor& input) {
    Recorder recorder;
    at::Tensor result = new_tensor(contiguous_layout(type_of(input)), recorder.read(input));
    recorder.annotate(result, constraint, parameter);
    return result;
  };
  return apply_linear(tensor, forward, [=](const at::Tensor& gradient) {
    return annotated_both_ways(gradient, constraint, parameter);
  });
}

at::Tensor hinted_both_ways(const at::Tensor& tensor, const ConstraintPtr& constraint) {
  const auto forward = [&](const at::Tensor& input) {
    Recorder recorder;
    return new_tensor(layout_like(input), recorder.constrain(recorder.read(input), constraint));
  };
  return apply_linear(tensor, forward,
                      [=](const at::Tensor& gradient) { return hinted_both_ways(gradient, constraint); });
}

Stage stage_on(const Mesh& mesh, std::optional<int64_t> index) {
  return index ? Stage{mesh.axes({axis_name(AxisRole::stage)}, "parallelize"), *index} : Stage{};
}

bool is_weight(const at::Tensor& tensor) { return base_of(tensor).is_leaf() && base_of(tensor).requires_grad(); }

// An activation of a process that has data of its own is split over that process's devices alone.
Sharding within_process(const Sharding& sharding, const at::Tensor& tensor) {
  const Axes processes = Engine::get().process_axes();
  if (processes.empty()) return sharding;
  std::vector<Axes> axes;
  for (const Tiling& tiling : sharding.dims) axes.push_back(without(axes_of(tiling), processes));
  return Sharding::of_axes(tensor.sizes().vec(), axes);
}

// The constraint, and whether it is a parameter's. A bad spec is refused before a wrong device.
std::pair<ConstraintPtr, bool> checked_mark(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                            std::optional<bool> said_parameter, const std::string& caller) {
  if (!tensor.defined()) check_on_device(tensor, caller);
  const bool parameter = said_parameter ? *said_parameter : is_weight(tensor);
  ConstraintPtr constraint = constraint_for(type_of(tensor), mesh, spec, parameter, caller);
  check_on_device(tensor, caller);
  if (parameter) return {std::move(constraint), true};
  const Sharding own = within_process(constraint->sharding, tensor);
  if (own == constraint->sharding) return {std::move(constraint), false};
  return {std::make_shared<Constraint>(own, shared_axes(own.tiled_axes(), constraint->data_axes)), false};
}

Sharding leading_sharding(const at::Tensor& tensor, const Mesh& mesh, PartitionSpec leading) {
  const bool has_sequence = tensor.is_floating_point() ? tensor.dim() == 3 : tensor.dim() >= 2;
  leading.resize(has_sequence ? 2 : 1);
  leading.resize(tensor.dim());
  return within_process(mesh.sharding(leading, tensor.sizes().vec(), "parallelize"), tensor);
}

// Not the stand-ins of vmap and torch.func.grad.
bool can_be_hinted(const at::Tensor& tensor) { return is_plait(tensor) && tensor.has_storage(); }

ConstraintPtr hint_for(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& leading,
                       std::optional<int64_t> stage) {
  Constraint constraint{leading_sharding(tensor, mesh, leading), {}, /*open=*/true};
  constraint.data_axes = without(constraint.sharding.tiled_axes(), axes_for(mesh, AxisRole::tensor));
  constraint.sharding.stage = stage_on(mesh, stage);
  return std::make_shared<Constraint>(std::move(constraint));
}

// What is computed may be split further by propagation.
void shard_unless_annotated(const at::Tensor& tensor, const Sharding& sharding) {
  Constraint constraint{sharding, sharding.tiled_axes()};
  Recorder recorder;
  const Cell& cell = cell_of(tensor);
  const LazyPtr& value = cell.content().value;
  if (!value || value->per_device || cell.content().annotation || Recorder::annotation_of(tensor)) return;
  constraint.open = !value->host.defined();
  recorder.annotate(tensor, std::make_shared<Constraint>(std::move(constraint)), /*parameter=*/false);
}

}  // namespace

void check_on_device(const at::Tensor& tensor, const std::string& caller) {
  if (is_plait(tensor)) return;
  if (!tensor.defined()) refuse(caller, ": the tensor is undefined.");
  refuse(caller, ": the tensor of shape ", tensor.sizes(), " is on ", tensor.device(),
         ". Move it, or its model, with .to(plait.device()) first.");
}

at::Tensor mark_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                         std::optional<bool> said_parameter) {
  const auto [constraint, parameter] = checked_mark(tensor, mesh, spec, said_parameter, "mark_sharding");
  {
    Recorder recorder;
    // `weight.data` and `weight.T` are no Parameters, but their storage is a parameter's.
    const bool of_weight = !parameter && cell_of(tensor).parameter && cell_of(tensor).content().annotation;
    recorder.annotate(tensor, of_weight ? std::make_shared<Constraint>(constraint->sharding) : constraint,
                      parameter || of_weight);
  }
  return tensor;  // the copy may need the GIL, so it comes after the mutex is free
}

at::Tensor mark_sharding_with_gradients(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                        std::optional<bool> said_parameter) {
  const auto [constraint, parameter] =
      checked_mark(tensor, mesh, spec, said_parameter, "mark_sharding_with_gradients");
  return annotated_both_ways(tensor, constraint, parameter);
}

at::Tensor ShardingSpec::apply(const at::Tensor& tensor) const {
  if (minibatch && tensor.is_cpu()) return from_minibatch(tensor, mesh, partition_spec);
  return mark_sharding(tensor.to(device()), mesh, partition_spec, /*parameter=*/false);
}

void clear_sharding(const at::Tensor& tensor) {
  check_on_device(tensor, "clear_sharding");
  Recorder().annotate(tensor, nullptr, false);
}

bool is_annotated(const at::Tensor& tensor) {
  if (!is_plait(tensor)) return false;
  const Recorder lock;
  return Recorder::annotation_of(tensor) != nullptr;
}

bool has_content(const at::Tensor& tensor) {
  const Recorder lock;
  return tensor.numel() == 0 || cell_of(tensor).content().value != nullptr;
}

void shard_parameter(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                     const std::vector<AxisRef>& fsdp_axes, std::optional<int64_t> stage) {
  const Shape shape = tensor.sizes().vec();
  std::vector<Axes> axes = mesh.axes(spec, shape, "parallelize");
  Axes free = mesh.axes(fsdp_axes, "parallelize");
  for (const Axes& used : axes) free = without(free, used);
  add_to_largest(axes, shape, free);
  check_on_device(tensor, "parallelize");
  Constraint constraint{Sharding::of_axes(shape, axes)};
  constraint.sharding.stage = stage_on(mesh, stage);
  if (!independent(constraint.sharding.axes()))
    refuse("parallelize: '", axis_name(AxisRole::stage), "' makes stages, so it cannot also be in the spec ",
           to_string(spec), ".");
  Recorder().annotate(tensor, std::make_shared<Constraint>(std::move(constraint)), /*parameter=*/true);
}

void hint(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& leading, std::optional<int64_t> stage,
          std::optional<int64_t> gradient_stage) {
  if (!can_be_hinted(tensor) || is_per_device(tensor) || is_weight(tensor)) return;
  if (tensor.requires_grad()) {
    tensor.register_hook(
        [constraint = hint_for(tensor, mesh, leading, gradient_stage)](const at::Tensor& gradient) {
          return can_be_hinted(gradient) ? hinted_both_ways(gradient, constraint) : gradient;
        });
  }
  Recorder().hint(tensor, hint_for(tensor, mesh, leading, stage));
}

at::Tensor with_hint(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& leading,
                     std::optional<int64_t> stage) {
  return is_per_device(tensor) ? tensor : hinted_both_ways(tensor, hint_for(tensor, mesh, leading, stage));
}

AxisList fsdp_data_axes(const Mesh& mesh, const AxisList& extra_data_axis) {
  const std::string caller = "SpmdFullyShardedDataParallel";
  const char* name = axis_name(AxisRole::data);
  if (!mesh.knows(name))
    refuse(caller, ": ", mesh.to_string(), " has no axis '", name, "'. Name one so, as in plait.make_mesh(", name,
           "=-1).");
  AxisList axes = extra_data_axis;
  axes.emplace_back(name);
  mesh.axes(axes, caller + ": extra_data_axis");
  return axes;
}

void shard_parameters(const std::vector<at::Tensor>& parameters, const Mesh& mesh) {
  for (const at::Tensor& parameter : parameters) {
    if (!is_annotated(parameter))
      shard_parameter(parameter, mesh, PartitionSpec(parameter.dim()), {axis_name(AxisRole::data)});
  }
}

std::vector<bool> have_own_rows(const std::vector<Shape>& batch) {
  const bool has_rows = std::ranges::any_of(batch, [](const Shape& s) { return s.size() > 1 && s[0] > 1; });
  std::vector<bool> flags;
  for (const Shape& shape : batch) flags.push_back(!shape.empty() && (!has_rows || shape[0] != 1));
  return flags;
}

void shard_batch(const std::vector<at::Tensor>& batch, const Mesh& mesh, const PartitionSpec& leading) {
  std::vector<Shape> shapes;
  for (const at::Tensor& tensor : batch) shapes.push_back(can_be_hinted(tensor) ? tensor.sizes().vec() : Shape{});
  const std::vector<bool> is_split = have_own_rows(shapes);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (is_split[i]) shard_unless_annotated(batch[i], leading_sharding(batch[i], mesh, leading));
  }
}

}  // namespace plait
