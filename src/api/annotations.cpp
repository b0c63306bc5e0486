#include "api/annotations.h"

#include <algorithm>

#include "api/linear_op.h"
#include "api/per_device.h"
#include "api/placement.h"
#include "base/message.h"
#include "device/recorder.h"

namespace plait {
namespace {

at::Tensor annotated_both_ways(const at::Tensor& tensor, const PlacementPtr& placement, bool parameter) {
  const auto forward = [&](const at::Tensor& input) {
    Recorder recorder;
    at::Tensor result = new_tensor(contiguous_layout(type_of(input)), recorder.read(input));
    recorder.annotate(result, placement, parameter);
    return result;
  };
  return apply_linear(tensor, forward, [=](const at::Tensor& gradient) {
    return annotated_both_ways(gradient, placement, parameter);
  });
}

at::Tensor hinted_both_ways(const at::Tensor& tensor, const PlacementPtr& placement) {
  const auto forward = [&](const at::Tensor& input) {
    LayoutPtr layout = input.is_non_overlapping_and_dense()
                           ? std::make_shared<Layout>(type_of(input), input.strides().vec())
                           : contiguous_layout(type_of(input));
    Recorder recorder;
    return new_tensor(layout, recorder.constrain(recorder.read(input), placement));
  };
  return apply_linear(tensor, forward,
                      [=](const at::Tensor& gradient) { return hinted_both_ways(gradient, placement); });
}

Stage stage_on(const Mesh& mesh, std::optional<int64_t> index) {
  return index ? Stage{mesh.axes({"pp"}, "parallelize"), *index} : Stage{};
}

}  // namespace

void check_on_device(const at::Tensor& tensor, const std::string& caller) {
  if (is_plait(tensor)) return;
  refuse(caller, ": the tensor of shape ", tensor.sizes(), " is on ", tensor.device(),
         ". Move it, or its model, with .to(plait.device()) first.");
}

void mark_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec, bool parameter) {
  const PlacementPtr placement = placement_for(type_of(tensor), mesh, spec, parameter, "mark_sharding");
  check_on_device(tensor, "mark_sharding");
  Recorder recorder;
  // `weight.data` and `weight.T` are no Parameters, but their storage is a parameter's.
  const bool of_weight = !parameter && cell_of(tensor).parameter && cell_of(tensor).content().annotation;
  recorder.annotate(tensor, of_weight ? std::make_shared<Placement>(placement->sharding) : placement,
                    parameter || of_weight);
}

at::Tensor mark_sharding_with_gradients(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                        bool parameter) {
  const std::string caller = "mark_sharding_with_gradients";
  const PlacementPtr placement = placement_for(type_of(tensor), mesh, spec, parameter, caller);
  check_on_device(tensor, caller);
  return annotated_both_ways(tensor, placement, parameter);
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
  Placement placement{Sharding::of_axes(shape, axes)};
  placement.sharding.stage = stage_on(mesh, stage);
  if (!independent(placement.sharding.axes()))
    refuse("parallelize: 'pp' makes stages, so it cannot also be in the spec ", to_string(spec), ".");
  Recorder().annotate(tensor, std::make_shared<Placement>(std::move(placement)), /*parameter=*/true);
}

at::Tensor with_hint(const at::Tensor& tensor, const Mesh& mesh, PartitionSpec leading,
                     std::optional<int64_t> stage) {
  if (is_per_device(tensor)) return tensor;
  leading.resize(tensor.dim());
  Placement placement{mesh.sharding(leading, tensor.sizes().vec(), "parallelize"), {}, /*open=*/true};
  placement.data_axes =
      without(placement.sharding.tiled_axes(), mesh.knows("tp") ? mesh.axes({"tp"}, "parallelize") : Axes{});
  placement.sharding.stage = stage_on(mesh, stage);
  return hinted_both_ways(tensor, std::make_shared<Placement>(std::move(placement)));
}

void shard_batch(const at::Tensor& tensor, const Mesh& mesh, PartitionSpec leading) {
  leading.resize(tensor.dim());
  Placement placement{mesh.sharding(leading, tensor.sizes().vec(), "parallelize")};
  placement.data_axes = placement.sharding.tiled_axes();
  Recorder recorder;
  const Cell& cell = cell_of(tensor);
  const LazyPtr& value = cell.content().value;
  if (!value || value->per_device || cell.content().annotation || Recorder::annotation_of(tensor)) return;
  placement.open = !value->host.defined();
  recorder.annotate(tensor, std::make_shared<Placement>(std::move(placement)), /*parameter=*/false);
}

}  // namespace plait
