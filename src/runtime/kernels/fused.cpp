#include "runtime/kernels/fused.h"

#include <ATen/ScalarOps.h>

#include <cmath>

#include "runtime/kernels/philox.h"

namespace plait {

bool have_strides(c10::ArrayRef<at::Tensor> tensors, const std::vector<Geometry>& geometries) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].strides().equals(geometries[i].strides)) return false;
  }
  return true;
}

std::vector<Geometry> geometries_of(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<Geometry> geometries;
  for (const at::Tensor& tensor : tensors) geometries.push_back({tensor.sizes().vec(), tensor.strides().vec()});
  return geometries;
}

// Every element must be read, by the thread that writes it, before it is written.
std::vector<std::pair<int, int>> overwritable_loads(const FusionBody& body, const Walk& walk) {
  std::vector<std::pair<int, int>> pairs;
  const auto reads_elsewhere = [&](const FusionBody::Op& op) {
    return moves_columns(op.code) && (op.code != ScalarOp::pick || body.ops[op.inputs[0]].code != ScalarOp::index);
  };
  if (std::ranges::any_of(body.ops, reads_elsewhere)) return pairs;
  for (size_t store = 0; store < body.ops.size(); ++store) {
    const Walk::Op& to = walk.ops[store];
    if (body.ops[store].code != ScalarOp::store || to.columns != walk.sizes.back()) continue;
    for (size_t load = 0; load < store; ++load) {
      const FusionBody::Op& op = body.ops[load];
      if (op.code == ScalarOp::load && op.dtype == body.ops[store].dtype && op.rows == body.ops[store].rows &&
          op.width == body.ops[store].width && walk.ops[load].strides == to.strides)
        pairs.emplace_back(to.tensor, walk.ops[load].tensor);
    }
  }
  return pairs;
}

std::pair<double, int64_t> evaluate_number(const FusionBody::Op& op, const c10::IValue* scalars, double a,
                                           double b) {
  switch (op.code) {
    case ScalarOp::constant: return {op.value, op.is_integer ? static_cast<int64_t>(op.value) : 0};
    case ScalarOp::threshold: return {0, bernoulli_threshold(a)};
    case ScalarOp::neg: return {-a, 0};
    case ScalarOp::log: return {std::log(a), 0};
    case ScalarOp::add: return {a + b, 0};
    case ScalarOp::sub: return {a - b, 0};
    case ScalarOp::mul: return {a * b, 0};
    case ScalarOp::div: return {a / b, 0};
    default: break;
  }
  const c10::IValue& given = scalars[op.scalar];
  const c10::Scalar value = given.isTensor() ? given.toTensor().item() : given.toScalar();
  if (op.dtype != DType::absent && !value.equal(0))
    at::detail::scalar_tensor_static(value, to_torch(op.dtype), at::kCPU);
  return op.is_integer ? std::pair{0.0, value.toLong()} : std::pair{value.toDouble(), int64_t{0}};
}

}  // namespace plait
