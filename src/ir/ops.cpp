#include "ir/ops.h"

namespace plait::ops {

CallPtr fused(FusionBodies bodies) {
  Operands inputs;
  for (const FusionBody& body : bodies) {
    for (size_t count = body.operand_count(); count > 0; --count)
      inputs.push_back({static_cast<int>(inputs.size())});
  }
  return std::make_shared<Call>(
      Call{kFused, {{"inputs", inputs}, {"bodies", std::make_shared<const FusionBodies>(std::move(bodies))}}});
}

const FusionBodies& bodies_of(const Call& fused) {
  return *std::get<std::shared_ptr<const FusionBodies>>(fused.find("bodies")->value);
}

Call permute(const Shape& dims) { return {kPermute, {{"self", Operand{0}}, {"dims", dims}}}; }
Call unary(const char* op) { return {op, {{"self", Operand{0}}}}; }

}  // namespace plait::ops
