#include "runtime/kernel.h"

#include <ATen/EmptyTensor.h>

namespace plait {

at::Tensor Frame::new_result(int index) const {
  return at::detail::empty_cpu(result_shapes[index], result_dtype(index));
}

std::vector<Range> Frame::ranges(const Value& value, int64_t dim) const {
  return local_ranges(value.sharding.dims[dim], value.type.shape[dim], device);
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
  return tensor.is_non_overlapping_and_dense();
}

Kernel make_kernel(const Graph& program, const Node& node) {
  static const KernelTable table = [] {
    KernelTable all;
    for (const auto add : {add_view_kernels, add_factory_kernels, add_fused_kernels, add_random_kernels,
                           add_vocabulary_kernels, add_product_kernels}) {
      add(all);
    }
    return all;
  }();
  const auto own = table.find(std::string(op_family(node.call->op)));
  if (own != table.end()) {
    if (Kernel kernel = own->second(program, node)) return kernel;
  }
  return aten_kernel(program, node);
}

}  // namespace plait
