#include "ir/ops.h"

namespace plait::ops {

Call permute(const Shape& dims) { return {kPermute, {{"self", Operand{0}}, {"dims", dims}}}; }
Call unary(const char* op) { return {op, {{"self", Operand{0}}}}; }

}  // namespace plait::ops
