// The operations of a fused op (see formula.h). Code relies on their order.
#pragma once

#include <cstdint>

namespace plait {

enum class Primitive : uint8_t {
  // Of one term.
  copy,
  neg,
  abs,
  sqrt,
  rsqrt,
  exp,
  log,
  tanh,
  erf,
  sigmoid,
  // Of two.
  add,
  sub,
  mul,
  div,
  max,
  min,
  // a * b + c, and 0 where a <= b but otherwise c.
  fma,
  zero_unless_above,
  // From a row to one number.
  row_sum,
  row_max,
  // Over all rows, and over everything. No other term may read these.
  column_sum,
  total,
  // a[b:], a then b, and a with b written over it from c on. The starts are numbers.
  slice,
  join,
  paste,
  // An operand of the node; a constant; one of the program's lifted scalars.
  load,
  constant,
  scalar,
};

}  // namespace plait
