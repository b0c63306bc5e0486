#include "ir/ops.h"

namespace plait::ops {

bool is_collective(const Call& call) {
  return call.op == kReshard || call.op == kRotate || call.op == kGroupExchange || call.op == kSendTo;
}

Call permute(const Shape& dims) { return {kPermute, {{"self", Operand{0}}, {"dims", dims}}}; }
Call unary(const char* op) { return {op, {{"self", Operand{0}}}}; }

}  // namespace plait::ops
