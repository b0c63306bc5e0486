// PyTorch's fused attention is recorded as plait::attention, whatever the devices are.
//
// The CPU's op carries the usual case, since tracers know it. Dropout, and values of another width, come by the op
// that PyTorch leaves to outside devices, whose backward is given the random state.
#include <ATen/ExpandUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>

#include "device/record/recorder.h"
#include "device/torch/generator.h"
#include "device/torch/ops/ops.h"
#include "device/torch/random_streams.h"
#include "device/torch/result_types.h"
#include "ir/view.h"

namespace plait {
namespace {

using at::Tensor;
using torch::jit::Stack;

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
               double dropout, bool is_causal, std::optional<double> scale, bool shares_heads) {
  const auto on_cpu = [&](const Tensor& values, double probability) {
    return at::native::_fused_sdp_choice_cpp(query, key, values, mask, probability, is_causal, scale, shares_heads);
  };
  const auto can_take = [](const Tensor& tensor) {
    // A tracer needs the Meta kernel, which only some releases have.
    static const bool can_trace =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("aten::_scaled_dot_product_fused_attention_overrideable_backward", "")
            .hasKernelForDispatchKey(c10::DispatchKey::Meta);
    return tensor.has_storage() && !tensor.key_set().has_any(c10::functorch_transforms_ks) &&
           (can_trace || !tensor.key_set().has_any(c10::python_ks));
  };
  const bool can_record = can_take(query) && can_take(key) && can_take(value) && dropout >= 0 && dropout < 1 &&
                          key.dim() == 4 && value.dim() == 4 && value.sym_stride(3) == 1 && value.sym_size(3) > 0 &&
                          key.sym_sizes().slice(0, 3) == value.sym_sizes().slice(0, 3);
  const bool is_unusual = can_record && (dropout > 0 || value.sym_size(3) != key.sym_size(3));
  if (is_unusual && on_cpu(key, 0) == static_cast<int64_t>(at::SDPBackend::flash_attention))
    return static_cast<int64_t>(at::SDPBackend::overrideable);
  return on_cpu(value, dropout);
}

// It is [batch, heads, sequence, ...], and lies in memory with the sequence before the heads.
LayoutPtr by_position(Shape sizes, DType dtype) {
  std::swap(sizes[1], sizes[2]);
  Shape strides = contiguous_strides(sizes);
  std::swap(sizes[1], sizes[2]);
  std::swap(strides[1], strides[2]);
  return std::make_shared<Layout>(TensorType{std::move(sizes), dtype}, std::move(strides));
}

std::vector<LayoutPtr> result_layouts(const NamedArguments& arguments, bool is_backward) {
  const Tensor query = arguments.tensor("query");
  const Tensor key = arguments.tensor("key");
  const Tensor value = arguments.tensor("value");
  TORCH_CHECK(
      query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.is_floating_point() &&
          key.dtype() == query.dtype() && value.dtype() == query.dtype() && key.size(3) == query.size(3) &&
          key.sizes().slice(0, 3) == value.sizes().slice(0, 3),
      "attention takes floating [batch, heads, sequence, width] tensors of one dtype whose sizes agree, but got ",
      query.sizes(), ", ", key.sizes(), " and ", value.sizes(), ".");
  const DType dtype = from_torch(query.scalar_type());
  if (is_backward)
    return {by_position(query.sizes().vec(), dtype), by_position(key.sizes().vec(), dtype),
            by_position(value.sizes().vec(), dtype)};
  const Shape rows = query.sizes().slice(0, 3).vec();
  const Shape sizes{rows[0], rows[1], rows[2], value.size(3)};
  return {std::make_shared<Layout>(TensorType{sizes, dtype}, at::infer_dense_strides(sizes, query.strides())),
          by_position(rows, accumulation_type(dtype))};
}

RandomCall random_call(const NamedArguments& arguments, bool is_backward) {
  if (!is_backward) return next_random_call(std::nullopt);
  return {static_cast<uint64_t>(arguments.tensor("philox_seed").item<int64_t>()),
          static_cast<uint64_t>(arguments.tensor("philox_offset").item<int64_t>())};
}

void record_attention(const c10::OperatorHandle& op, Stack* stack) {
  Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const NamedArguments arguments(op.schema(), given);
  const bool is_backward = arguments.tensor("grad_out").defined();
  const double dropout = arguments["dropout_p"].toDouble();
  const bool is_overrideable = op.schema().name().find("overrideable") != std::string::npos;
  TORCH_CHECK(dropout == 0 || is_overrideable,
              "scaled_dot_product_attention_flash_attention: Currently do not support dropout > 0");
  Engine::get().flush_if_due(given);

  const bool is_causal = arguments["is_causal"].toBool();
  const std::optional<double> scale = arguments["scale"].toOptional<double>();
  Call call{is_backward ? ops::kAttentionBackward : ops::kAttention};
  Key key{1, is_causal ? 1 : 0, scale ? 1 : 0, std::bit_cast<int64_t>(scale.value_or(0)), dropout > 0 ? 1 : 0};
  std::vector<Tensor> tensors;
  for (const char* name : {"query", "key", "value", "attn_mask", "attn_bias", "grad_out", "out", "logsumexp"}) {
    const Tensor tensor = arguments.tensor(name);
    key.push_back(tensor.defined() ? 1 : 0);
    if (!tensor.defined()) continue;
    TORCH_CHECK(is_plait(tensor), "Expected all tensors to be on the same device, but attention got '", name,
                "' on ", tensor.device(), " and others on plait:0. Move it with .to(plait.device()).");
    call.set(std::string_view(name) == "attn_bias" ? "attn_mask" : name, Operand{static_cast<int>(tensors.size())});
    append_geometry(key, tensors.emplace_back(tensor));
  }
  const RandomCall taken = dropout > 0 ? random_call(arguments, is_backward) : RandomCall{};
  const Scalars scalars{static_cast<int64_t>(taken.seed), static_cast<int64_t>(taken.call), dropout};
  Variation streams;
  if (dropout > 0 && Variation::is_in_use) {
    const Recorder lock;
    for (const int i : {0, 1, 2}) streams = streams | shards_behind(tensors[i]);
  }
  if (streams.varies()) append_list(key, streams.classes());
  SignaturePtr signature = Engine::get().find_signature(key);
  if (!signature) {
    call.set("is_causal", is_causal);
    call.set("scale", scale ? Attribute(*scale) : Attribute());
    if (dropout > 0)
      call.arguments.insert(call.arguments.end(),
                            {{"seed", Lifted{0}}, {"call", Lifted{1}}, {"dropout", Lifted{2}}});
    if (streams.varies()) call.set("streams", streams.classes());
    Signature made{0, std::make_shared<Call>(std::move(call)), result_layouts(arguments, is_backward)};
    signature = Recorder().signatures().insert(std::move(key), std::move(made));
  }
  {
    Recorder recorder;
    Lazies operands;
    for (const Tensor& tensor : tensors) operands.push_back(recorder.read(tensor));
    const Lazies& results = recorder.append(signature, std::move(operands), dropout > 0 ? scalars : Scalars{});
    for (size_t r = 0; r < results.size(); ++r) {
      results[r]->variation = results[r]->variation | streams;
      stack->emplace_back(new_tensor(signature->results[r], results[r]));
    }
  }
  if (!is_overrideable) return;
  if (is_backward) return torch::jit::push(*stack, Tensor());
  const auto number = [&](int place) {
    return at::scalar_tensor(scalars[place].toInt(), at::dtype(at::kLong).device(at::kCPU));
  };
  torch::jit::push(*stack, Tensor(), Tensor(), tensors[0].size(2), tensors[1].size(2), number(0), number(1),
                   Tensor());
}

}  // namespace

void add_attention_ops(OpRegistry& registry) {
  for (const std::string name :
       {"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_fused_attention_overrideable"}) {
    registry.add(name, torch::CppFunction::makeFromBoxedFunction<&record_attention>());
    registry.add(name + "_backward", torch::CppFunction::makeFromBoxedFunction<&record_attention>());
  }
  registry.add("_fused_sdp_choice", choose);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose);
}

}  // namespace plait
