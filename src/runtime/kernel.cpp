#include "runtime/kernel.h"

#include "base/hash.h"
#include "runtime/backend.h"

namespace plait {

at::Tensor Frame::new_result(int index) const { return stream.empty(result_shapes[index], result_dtype(index)); }

std::vector<Range> Frame::ranges(const Value& value, int64_t dim) const {
  return local_ranges(value.sharding.dims[dim], value.type.shape[dim], device);
}

at::Tensor Frame::indices(const Value& value, int64_t dim) const {
  const int64_t count = local_size(value.sharding.dims[dim], value.type.shape[dim], device);
  return stream.upload({count}, at::kLong, [&](const at::Tensor& all) {
    auto* next = all.mutable_data_ptr<int64_t>();
    for (const Range& range : ranges(value, dim)) {
      for (int64_t i = range.start; i < range.stop; ++i) *next++ = i;
    }
  });
}

int64_t Frame::seed() const {
  const int64_t given = number(node.call->find("seed")->value).toInt();
  const Argument* streams = node.call->find("streams");
  return streams == nullptr ? given : static_cast<int64_t>(mix(given, std::get<Shape>(streams->value)[device]));
}

at::Tensor Frame::named(std::string_view name) const {
  const Argument* argument = node.call->find(name);
  const auto* operand = argument != nullptr ? std::get_if<Operand>(&argument->value) : nullptr;
  return operand != nullptr && operand->index >= 0 ? operands[operand->index] : at::Tensor();
}

c10::IValue Frame::number(const Attribute& attribute) const {
  if (const auto* lifted = std::get_if<Lifted>(&attribute)) return scalars[lifted->index];
  if (const auto* whole = std::get_if<int64_t>(&attribute)) return *whole;
  return std::get<double>(attribute);
}

bool is_own(const at::Tensor& tensor) {
  if (tensor.use_count() != 1 || tensor.storage().use_count() != 1) return false;
  // `use_count` is a relaxed load. Taking and dropping a reference orders what follows after the reads of the
  // device that let go last.
  static_cast<void>(c10::Storage(tensor.storage()));
  // A result in a small part of a buffer would keep all of that alive.
  if (tensor.storage().nbytes() > tensor.nbytes() + tensor.nbytes() / 8) return false;
  const bool has_padded_rows =
      tensor.dim() == 2 && tensor.stride(1) == 1 && tensor.stride(0) == ceil_div(tensor.size(1), 8) * 8;
  return has_padded_rows || tensor.is_non_overlapping_and_dense();
}

KernelTable common_kernels() {
  KernelTable all;
  for (const auto add : {add_view_kernels, add_factory_kernels, add_lookup_kernels, add_vocabulary_kernels,
                         add_reduction_kernels, add_grouped_mm_kernels, add_attention_kernels, add_ring_kernels})
    add(all);
  return all;
}

Kernel wide_matmul(const Graph& program, const Node& node) {
  const DType dtype = program.type(node.operands[0]).dtype;
  if (node.operands.size() != 2 || dtype == accumulation_type(dtype) ||
      dtype == program.type(node.results[0]).dtype)
    return {};
  return [](Frame& frame) { frame.results[0] = frame.backend.multiply_wide(frame.operands[0], frame.operands[1]); };
}

Kernel find_kernel(const KernelTable& table, const Graph& program, const Node& node) {
  const auto own = table.find(std::string(op_family(node.call->op)));
  return own != table.end() ? own->second(program, node) : nullptr;
}

}  // namespace plait
