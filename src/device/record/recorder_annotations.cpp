// The part of recorder.h that places values.
#include <algorithm>

#include "device/record/recorder.h"

namespace plait {
namespace {

// A loop that marks ever new slices of one tensor must not grow without bound either.
constexpr size_t kMaxViewAnnotations = 256;

Key view_key(const at::Tensor& tensor) {
  Key key{tensor.storage_offset()};
  append_geometry(key, tensor);
  return key;
}

}  // namespace

LazyPtr Recorder::constrain(LazyPtr value, const ConstraintPtr& constraint, bool parameter,
                            std::optional<Location> line) {
  TORCH_CHECK_VALUE(!value->per_device,
                    "plait: a per-device tensor has no sharding. Return it from shard_map, or pass it through "
                    "disable_manual_sharding, before it is annotated or written to an annotated tensor.");
  const ConstraintPtr& known = value->known_constraint();
  if (known && *known == *constraint && (value->parameter || !parameter)) return value;
  if (value->host.defined() && !constraint->open) {
    // This adds nothing to the trace, so a loader's thread does not disturb the step's graph.
    LazyPtr placed = upload(value->host);
    placed->constraint = constraint;
    placed->annotated_at = line.value_or(location_);
    placed->parameter = parameter;
    placed->from_parameter = value->from_parameter || parameter;
    return placed;
  }
  return record_constraint(std::move(value), constraint, parameter, line.value_or(location_));
}

LazyPtr Recorder::record_constraint(LazyPtr value, const ConstraintPtr& constraint, bool parameter, Location line) {
  Key details{parameter ? 1 : 0};
  append_key(details, *constraint);
  const auto make = [&](Signature& signature) {
    signature.constraint = constraint;
    signature.parameter = parameter;
    return ops::unary(ops::kConstrain);
  };
  value = apply(signatures().own(ops::kConstrain, {}, *value->type, details, make), {value});
  value->annotated_at = line;
  return value;
}

void Recorder::introduce_to_peers(const at::Tensor& tensor) {
  Cell& cell = touch(tensor);
  const LazyPtr value = cell.content().value;
  if (!value || !value->buffer || value->buffer->shard_hashes.empty() || value->buffer->number != 0) return;
  cell.set_value(record_constraint(value, value->buffer->constraint, cell.parameter, cell.content().annotated_at));
}

LazyPtr Recorder::with_view_annotation(const at::Tensor& tensor, LazyPtr value) {
  const auto& annotations = cell_of(tensor).view_annotations;
  if (annotations.empty()) return value;
  const auto own = std::ranges::find(annotations, view_key(tensor), &std::pair<Key, ConstraintPtr>::first);
  return own == annotations.end() ? value : constrain(std::move(value), own->second);
}

void Recorder::rebase(const at::Tensor& tensor, LayoutPtr layout) {
  Cell& cell = cell_of(tensor);
  const Content& content = cell.content();
  if (content.layout && has_layout(tensor, *content.layout)) return;
  LazyPtr value = content.value;
  if (value && value->host.defined()) {
    value = upload(view_on_host(value->host, *content.layout, tensor));
  } else if (value) {
    value = tensor.numel() == 0 ? nullptr : read_storage(tensor);
  }
  cell.set({std::move(value), std::move(layout), nullptr});
}

void Recorder::annotate(const at::Tensor& tensor, const ConstraintPtr& constraint, bool parameter) {
  Cell& cell = touch(tensor);
  LayoutPtr layout = covering_layout(tensor);
  if (!layout) {
    if (constraint && cell.content().value && cell.content().value->per_device)
      constrain(cell.content().value, constraint);
    Key key = view_key(tensor);
    std::erase_if(cell.view_annotations, [&](const auto& annotation) { return annotation.first == key; });
    if (cell.view_annotations.size() == kMaxViewAnnotations)
      cell.view_annotations.erase(cell.view_annotations.begin());
    if (constraint) cell.view_annotations.emplace_back(std::move(key), constraint);
    return;
  }
  rebase(tensor, std::move(layout));
  Content content = cell.content();
  if (constraint) {
    if (content.value) content.value = constrain(content.value, constraint, parameter);
    cell.parameter = parameter;
  } else if (content.value && content.value->host.defined()) {
    content.value = upload(content.value->host);
  } else if (content.value && content.value->known_constraint() && !content.value->per_device) {
    content.value = constrain(content.value, std::make_shared<Constraint>(Sharding::replicated(tensor.dim())));
  }
  content.annotation = constraint;
  content.annotated_at = constraint ? location_ : Location::unknown;
  cell.set(std::move(content));
}

void Recorder::hint(const at::Tensor& tensor, ConstraintPtr constraint) {
  Cell& cell = touch(tensor);
  const Content& content = cell.content();
  if (!content.value || cell.parameter || tensor.numel() == 0) return;
  // What outlives the step stays as it is, unless an earlier part of the step has left it on a stage.
  const ConstraintPtr& computed = content.value->computed_constraint();
  if (computed ? computed->sharding.stage.is_everywhere() : !content.value->is_pending()) return;
  if (const ConstraintPtr own = annotation_of(tensor); own && !own->open) {
    Constraint staged{own->sharding, own->data_axes, /*open=*/true};
    staged.sharding.stage = constraint->sharding.stage;
    constraint = std::make_shared<Constraint>(std::move(staged));
  }
  LayoutPtr layout = covering_layout(tensor);
  if (!layout) return annotate(tensor, constraint, /*parameter=*/false);
  if (!content.annotation) rebase(tensor, std::move(layout));
  if (has_layout(tensor, *content.layout)) cell.set_value(constrain(content.value, constraint));
}

ConstraintPtr Recorder::annotation_of(const at::Tensor& tensor) {
  const Cell& cell = cell_of(tensor);
  if (cell.content().layout && has_layout(tensor, *cell.content().layout)) return cell.content().annotation;
  const auto own =
      std::ranges::find(cell.view_annotations, view_key(tensor), &std::pair<Key, ConstraintPtr>::first);
  return own == cell.view_annotations.end() ? nullptr : own->second;
}

void Recorder::place_gradient(const at::Tensor& parameter, const at::Tensor& gradient) {
  Cell& cell = touch(gradient);
  const LazyPtr& value = cell.content().value;
  if (!value || !value->is_pending() || value->per_device || cell.content().annotation) return;
  const ConstraintPtr annotation = annotation_of(parameter);
  LayoutPtr layout = covering_layout(gradient);
  if (!annotation || !layout || gradient.sizes() != parameter.sizes()) return;
  rebase(gradient, std::move(layout));
  cell.set_value(constrain(value, annotation, false, cell_of(parameter).content().annotated_at));
  cell.stamp = engine_.epoch_;
}

void Recorder::keep_updated_tensors_in_place() {
  for (const Write& write : engine_.trace_.writes) {
    const auto cell = write.cell.lock();
    if (!cell || std::exchange(cell->stamp, engine_.epoch_.load()) == engine_.epoch_) continue;
    const Content& now = cell->content();
    const Lazy& before = *write.before.value;
    if (now.annotation || !before.computed_constraint() || before.per_device || now.layout != write.before.layout)
      continue;
    if (now.value->per_device || now.value->error) continue;
    author_ = write.author;
    cell->set_value(constrain(now.value, before.computed_constraint(), now.value->parameter, Location::unknown));
  }
}

}  // namespace plait
