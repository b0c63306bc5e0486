// The operations of a fusion body (see fusion_body.h). Code relies on their order.
#pragma once

#include <cstdint>

namespace plait {

enum class ScalarOp : uint8_t {
  // Of one input. `round` gives the nearest value of a floating dtype, or wraps round to an integer dtype.
  copy,
  round,
  to_real,
  to_integer,
  neg,
  abs,
  sqrt,
  rsqrt,
  exp,
  expm1,
  log,
  sin,
  cos,
  tanh,
  erf,
  sigmoid,
  // Of two. `max` and `min` keep a NaN. A comparison gives the real 0 or 1.
  add,
  sub,
  mul,
  div,
  max,
  min,
  eq,
  ne,
  lt,
  le,
  // a * b + c, and b where a is not 0 but otherwise c.
  fma,
  select,
  // From a row to one number. `pick` is a[b], with b clamped to the columns that the device has.
  row_sum,
  row_max,
  pick,
  // a[b:], a then b, and a with b written over it from c on. The starts are numbers.
  slice,
  join,
  paste,
  // An operand of the node; each element's row-major index in its whole tensor; and whether that element of the
  // Philox stream (seed a, call b) is under the threshold c.
  load,
  index,
  bernoulli,
  // The node's results: a itself, its sum over all rows, and its sum over everything. Nothing reads these.
  store,
  column_sum,
  total,
  // Numbers: a constant, a lifted scalar of the program, and the threshold for the probability a.
  constant,
  scalar,
  threshold,
};

constexpr bool is_elementwise(ScalarOp op) { return op <= ScalarOp::select; }
constexpr bool reduces_row(ScalarOp op) { return op == ScalarOp::row_sum || op == ScalarOp::row_max; }
constexpr bool moves_columns(ScalarOp op) { return op >= ScalarOp::pick && op <= ScalarOp::paste; }
constexpr bool sums_rows(ScalarOp op) { return op == ScalarOp::column_sum || op == ScalarOp::total; }
constexpr bool is_result(ScalarOp op) { return op == ScalarOp::store || sums_rows(op); }
// Whether the op has a place in a tensor for each element.
constexpr bool has_strides(ScalarOp op) { return op >= ScalarOp::load && op <= ScalarOp::store; }

}  // namespace plait
