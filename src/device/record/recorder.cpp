#include "device/record/recorder.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <span>

#include "compiler/ops/op_info.h"
#include "device/launch/host_integers.h"
#include "device/record/backward_lines.h"
#include "device/record/fingerprint.h"
#include "ir/ops.h"
#include "ir/view.h"

namespace plait {
namespace {

// A loop that never syncs is flushed at these. The first is above a step with thousands of parameters. A trace that
// uses no parameter is no training step, and nothing is gained by keeping it whole.
constexpr size_t kMaxEntries = 1 << 17;
constexpr size_t kMaxEntriesWithoutParameters = 1 << 12;
constexpr int64_t kMaxUploadedBytes = int64_t{1} << 29;

}  // namespace

TensorType type_of(const at::Tensor& tensor) { return {tensor.sizes().vec(), from_torch(tensor.scalar_type())}; }

TensorType distinct_type_of(const at::Tensor& tensor) {
  TensorType type = type_of(tensor);
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) type.shape[d] = 1;
  }
  return type;
}

at::Tensor view_on_host(const at::Tensor& whole, const Layout& layout, const at::Tensor& view) {
  if (has_layout(view, layout)) return whole;
  at::Tensor memory = whole.permute(stride_order(layout.type.shape, layout.strides)).contiguous().view({-1});
  if (memory.scalar_type() != view.scalar_type()) {
    const int64_t bytes = layout.type.bytes() / view.element_size() * view.element_size();
    memory =
        memory.clone(at::MemoryFormat::Contiguous).view(at::kByte).narrow(0, 0, bytes).view(view.scalar_type());
  }
  return memory.as_strided(view.sizes(), view.strides(), memory.storage_offset() + view.storage_offset());
}

Recorder::Recorder()
    : engine_(Engine::get()),
      location_(engine_.locate()),
      phase_(in_backward() ? Phase::backward : Phase::forward),
      author_(current_author()),
      lock_(engine_.mutex_) {
  engine_.raise_own_error();
  if (engine_.dry_run_) module_ = engine_.dry_run_->current_module(location_ != Location::unknown);
  location_ = with_backward_line(location_);
}

Cell& Recorder::touch(const at::Tensor& tensor) {
  Cell& cell = cell_of(tensor);
  if (engine_.dry_run_) engine_.dry_run_->remember(cell);
  return cell;
}

void Recorder::count_upload(Lazy& value) {
  if (value.host.defined() && std::exchange(value.counted_in, engine_.epoch_.load()) != engine_.epoch_)
    engine_.uploaded_bytes_ += value.type->bytes();
}

const Lazies& Recorder::append(SignaturePtr signature, Lazies operands, Scalars scalars) {
  bool from_parameter = false;
  bool per_device = false;
  Variation variation;
  Variation shards;
  bool has_weight = false;
  bool has_data = false;
  for (const LazyPtr& operand : operands) {
    const bool is_weight = operand->parameter || operand->of_weights;
    has_weight |= is_weight;
    has_data |= !is_weight && operand->type->rank() > 0;
    operand->rethrow_if_failed();
    from_parameter |= operand->from_parameter || operand->parameter;
    if (operand->per_device) {
      per_device = true;
      shards = shards | operand->shards;
      if (!op_info(op_family(signature->call->op)).reads_only_types) variation = variation | operand->variation;
    }
    if (!operand->parameter) count_upload(*operand);
  }
  const uint64_t fingerprint = engine_.peers() != nullptr ? fingerprint_of(*signature, operands, scalars) : 0;
  Lazies results;
  for (const LayoutPtr& layout : signature->results) {
    Lazy& result = *results.emplace_back(std::make_shared<Lazy>(type_of(layout)));
    result.serial = engine_.serial_ + 1;
    result.fingerprint = fingerprint + results.size();
    result.constraint = signature->constraint;
    result.parameter = signature->parameter;
    result.from_parameter = from_parameter || signature->parameter;
    result.of_weights = has_weight && !has_data;
    result.invites_splitting = has_weight && has_data && engine_.chooses_shardings_;
    result.per_device = signature->per_device.value_or(per_device);
    if (result.per_device) std::tie(result.variation, result.shards) = std::pair{variation, shards};
    if (layout->type.dtype == DType::int64 && layout->type.bytes() > 0) {
      c10::SmallVector<RangedOperand, 4> ranged;
      for (const LazyPtr& operand : operands) ranged.push_back({operand->type.get(), operand->range});
      result.range =
          range_of_result(*signature->call, static_cast<int>(results.size()) - 1, layout->type, ranged, scalars);
    }
  }
  std::vector<Entry>& entries = engine_.current_trace().entries;
  engine_.uses_parameters_ |= from_parameter || signature->parameter;
  if (signature->body) engine_.captured_ops_ += signature->body->steps.size();
  if (entries.size() + engine_.captured_ops_ >=
          (engine_.uses_parameters_ ? kMaxEntries : kMaxEntriesWithoutParameters) ||
      engine_.uploaded_bytes_ > kMaxUploadedBytes)
    engine_.too_long_ = true;
  return entries
      .emplace_back(std::move(signature), std::move(operands), std::move(results), std::move(scalars), location_,
                    module_, phase_, ++engine_.serial_, fingerprint, author_)
      .results;
}

void Recorder::set_fingerprint(uint64_t fingerprint) {
  Entry& entry = engine_.current_trace().entries.back();
  entry.results[0]->fingerprint = entry.fingerprint = fingerprint;
}

at::Tensor Recorder::assemble(const Buffer& buffer) {
  return buffer.assemble(engine_.topology().first_device(),
                         [&](int64_t device) { return engine_.agreement_->fetch(buffer, device); });
}

void Recorder::find_exact_range(Lazy& value) {
  // One process may have computed an ancestor alone, and all must record the same ops.
  if (engine_.peers() != nullptr || value.type->dtype != DType::int64 || value.type->bytes() == 0) return;
  const at::Tensor known = evaluate_on_host(engine_.current_trace(), value);
  if (known.defined()) value.range = IntegerRange::of(std::span(known.const_data_ptr<int64_t>(), known.numel()));
}

LazyPtr Recorder::upload(at::Tensor snapshot) {
  auto value = std::make_shared<Lazy>(std::make_shared<TensorType>(type_of(snapshot)));
  if (snapshot.scalar_type() == at::kLong && snapshot.numel() > 0 && snapshot.is_contiguous())
    value->range = IntegerRange::of(std::span(snapshot.const_data_ptr<int64_t>(), snapshot.numel()));
  if (engine_.peers() != nullptr) value->fingerprint = hash_of(snapshot);
  value->host = std::move(snapshot);
  return value;
}

LazyPtr Recorder::full(const TensorType& type, const c10::Scalar& value) {
  // Autograd's zeros never change, and the compiler can spare them.
  if (phase_ == Phase::backward && is_floating(type.dtype) && value.isIntegral(false) && value.equal(0)) {
    const auto zeros = [](Signature&) { return Call{ops::kFull, {{"value", int64_t{0}}}}; };
    return apply(signatures().own(ops::kFull, {}, type, {0}, zeros), {}, {});
  }
  const auto make = [](Signature&) { return Call{ops::kFull, {{"value", Lifted{0}}}}; };
  return apply(signatures().own(ops::kFull, {}, type, {}, make), {}, {value});
}

LazyPtr Recorder::conform(LazyPtr value, const TensorType& type) {
  const auto change = [&](const char* op, const TensorType& to) {
    if (*value->type == to) return;
    value = apply(signatures().own(op, {value->type.get()}, to, {}, [&](Signature&) { return ops::unary(op); }),
                  {value});
  };
  change(ops::kConvert, {value->type->shape, type.dtype});
  change(ops::kExpand, type);
  return value;
}

LazyPtr Recorder::follow(const Chain& chain, LazyPtr value) {
  for (const Link& link : chain) value = apply(link.signature, {std::move(value)}, link.scalars);
  return value;
}

// The storage's content, with zeros if nothing was written yet.
const Content& Recorder::content_or_zeros(const at::Tensor& tensor) {
  Cell& cell = touch(tensor);
  if (cell.content().value) return cell.content();
  Content content = cell.content();
  if (!content.layout) content.layout = covering_layout(tensor);
  if (!content.layout) {
    const auto length = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
    content.layout = contiguous_layout({{length}, from_torch(tensor.scalar_type())});
  }
  content.value = full(content.layout->type, 0);
  if (content.annotation)
    content.value = constrain(content.value, content.annotation, cell.parameter, content.annotated_at);
  cell.set(std::move(content));
  return cell.content();
}

void Recorder::note_parameter(const at::Tensor& tensor, Cell& cell) {
  const Content& content = cell.content();
  if (content.annotation && c10::GradMode::is_enabled() && !in_backward())
    cell.trainer = std::this_thread::get_id();
  // A reentrant checkpoint makes leaves of activations, during the backward pass.
  if (content.annotation ? cell.tracked : cell.parameter || in_backward()) return;
  const at::TensorBase& base = base_of(tensor);
  if (!base.is_leaf()) return;
  (content.annotation ? cell.tracked : cell.parameter) = true;
  if (content.annotation) engine_.parameters_.emplace_back(base.getIntrusivePtr(), weak_reference(cell));
}

const LazyPtr& Recorder::read_whole(const at::Tensor& tensor) {
  const Content& content = content_or_zeros(tensor);
  Cell& cell = cell_of(tensor);
  if (tensor.requires_grad()) {
    note_parameter(tensor, cell);
    content.value->from_parameter = true;
  }
  content.value->parameter |= cell.parameter;
  if (content.annotation) content.value->annotated_at = content.annotated_at;
  return content.value;
}

LazyPtr Recorder::read_storage(const at::Tensor& tensor) {
  read_whole(tensor);
  Cell& cell = cell_of(tensor);
  const Content& content = cell.content();
  if (has_layout(tensor, *content.layout)) return content.value;
  // Bytes that were uploaded without a type, as by torch.load, get one before they reach the devices.
  if (content.value->host.defined() && !content.annotation && content.layout->type.dtype == DType::uint8 &&
      tensor.scalar_type() != at::kByte) {
    if (LayoutPtr layout = covering_layout(tensor)) {
      cell.set({upload(view_on_host(content.value->host, *content.layout, tensor)), std::move(layout), nullptr});
      return content.value;
    }
  }
  const auto plan = views().plan(*content.layout, tensor);
  return follow(plan->present, follow(plan->take, follow(plan->open, content.value)));
}

LazyPtr Recorder::apply_sign_bits(const at::Tensor& tensor, LazyPtr value) {
  const auto flip = [&](const char* op) {
    const auto make = [&](Signature&) { return Call{op, {{"self", Operand{0}}}, /*pointwise=*/true}; };
    value = apply(signatures().own(op, {}, *value->type, {}, make), {value});
  };
  if (tensor.is_conj()) flip("aten::conj_physical");
  if (tensor.is_neg()) flip("aten::neg");
  return value;
}

LazyPtr Recorder::read(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return full(type_of(tensor), 0);
  LazyPtr value = apply_sign_bits(tensor, read_storage(tensor));
  return with_view_annotation(tensor, std::move(value));
}

void Recorder::store(Cell& cell, LazyPtr value) {
  const Content& before = cell.content();
  TORCH_CHECK_VALUE(!value->per_device || !cell.parameter || (before.value && before.value->per_device),
                    "plait: a per-device tensor cannot be written to a whole parameter. If it is the parameter's "
                    "gradient, pass the parameter through shard_map or enable_manual_sharding before using it.");
  if (before.annotation)
    value = constrain(std::move(value), before.annotation, cell.parameter, before.annotated_at);
  if (cell.parameter) engine_.current_trace().note_parameter_write(*value);
  if (before.value) {
    engine_.current_trace().writes.push_back({weak_reference(cell), before, engine_.serial_, author_});
    if (!cell.parameter) count_upload(*value);
    if (engine_.trace_.writes.size() >= kMaxEntries || engine_.uploaded_bytes_ > kMaxUploadedBytes) {
      engine_.too_long_ = true;
    }
    cell.written_in = engine_.epoch_.load();
  }
  cell.set_value(std::move(value));
}

void Recorder::write(const at::Tensor& tensor, LazyPtr value) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    TORCH_CHECK(tensor.stride(d) != 0 || tensor.size(d) <= 1 || tensor.numel() == 0,
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation.");
  }
  write_distinct(tensor, std::move(value));
}

void Recorder::write_distinct(const at::Tensor& tensor, LazyPtr value) {
  if (tensor.numel() == 0) return;
  value = apply_sign_bits(tensor, std::move(value));
  Cell& cell = touch(tensor);
  const Content& content = cell.content();
  if (!content.value && !content.annotation && !(content.layout && has_layout(tensor, *content.layout))) {
    if (LayoutPtr layout = covering_layout(tensor)) cell.set({nullptr, std::move(layout), nullptr});
  }
  if (content.layout && has_layout(tensor, *content.layout)) {
    store(cell, std::move(value));
    return;
  }
  if (!content.layout) content_or_zeros(tensor);
  const auto plan = views().plan(*content.layout, tensor);
  value = follow(plan->gather, std::move(value));
  if (!plan->put.empty()) {
    LazyPtr opened = follow(plan->open, content_or_zeros(tensor).value);
    value = apply(plan->put[0].signature, {std::move(opened), std::move(value)}, plan->put[0].scalars);
  }
  store(cell, follow(plan->close, std::move(value)));
}

void Recorder::resize(const c10::Storage& storage, size_t bytes) {
  Cell& cell = cell_of(storage);
  TORCH_CHECK(!engine_.dry_run_ || engine_.dry_run_->has_made(cell),
              "plait.explain could not undo resizing a tensor that was made before it.");
  const Content old = cell.content();
  const size_t old_bytes = storage.nbytes();
  if (bytes == old_bytes) return;
  storage.set_data_ptr_noswap(allocate_cell(bytes, c10::intrusive_ptr<Cell>::reclaim_copy(&cell)));
  storage.set_nbytes(bytes);
  // Earlier writes cannot be undone into a storage of another size.
  engine_.trace_.forget_writes(cell);
  cell.set({});
  if (!old.value || bytes == 0 || old_bytes == 0) return;

  const DType dtype = old.layout->type.dtype;
  const auto elements = [&](size_t count) {
    return TensorType{{static_cast<int64_t>(count) / element_bytes(dtype)}, dtype};
  };
  const auto front = [&](const at::Tensor& tensor) {
    const Shape kept = elements(std::min(bytes, old_bytes)).shape;
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(kept);
    return tensor;
  };
  const at::Tensor resized = new_tensor(contiguous_layout(elements(bytes)), nullptr);
  write(front(resized), read(front(new_tensor(old.layout, old.value))));
  cell.set(cell_of(resized).content());
}

}  // namespace plait
