// The loops themselves. Each file that includes this gets its own, for the instruction set that it is built for.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <utility>

#include "runtime/cpu/vector/typed_loops_body.h"

namespace plait::CPU_CAPABILITY {

using Vec = at::vec::Vectorized<float>;
inline constexpr int64_t kLanes = Vec::size();

template <bool repeats>
struct Reader {
  const float* row;
  Vec all = repeats ? Vec(*row) : Vec();

  Vec at(int64_t column, int64_t count = kLanes) const { return repeats ? all : Vec::loadu(row + column, count); }
};

template <auto function, bool... repeats, size_t... i>
void map_rows(Rows out, const Rows* inputs, int64_t rows, int64_t columns, std::index_sequence<i...> /*indices*/) {
  for (int64_t r = 0; r < rows; ++r) {
    [&](const Reader<repeats>... readers) {
      float* row = out.data + r * out.stride;
      int64_t c = 0;
#pragma GCC unroll 4
      for (; c + kLanes <= columns; c += kLanes) function(readers.at(c)...).store(row + c);
      if (c < columns) function(readers.at(c, columns - c)...).store(row + c, static_cast<int>(columns - c));
    }(Reader<repeats>{inputs[i].data + r * inputs[i].stride}...);
  }
}

// Turns each input's `repeats` into a template argument.
template <auto function, size_t arity, bool... repeats>
void map(Rows out, const Rows* inputs, int64_t rows, int64_t columns) {
  if constexpr (sizeof...(repeats) < arity) {
    const Loop next = inputs[sizeof...(repeats)].repeats ? map<function, arity, repeats..., true>
                                                         : map<function, arity, repeats..., false>;
    next(out, inputs, rows, columns);
  } else {
    bool one_run = out.stride == columns;
    for (size_t i = 0; i < arity; ++i) one_run &= inputs[i].stride == (inputs[i].repeats ? 0 : columns);
    map_rows<function, repeats...>(out, inputs, one_run ? 1 : rows, one_run ? rows * columns : columns,
                                   std::make_index_sequence<arity>());
  }
}

inline void sum_rows(Rows out, const Rows* input, int64_t rows, int64_t columns) {
  // Short float sums that are added up in double keep a long row as exact as ATen's cascade does.
  constexpr int64_t kRun = 64 * kLanes;
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = input->data + r * input->stride;
    double sum = input->repeats ? static_cast<double>(*row) * static_cast<double>(columns) : 0;
    for (int64_t c = 0; c < columns && !input->repeats;) {
      const int64_t stop = c + kRun < columns ? c + kRun : columns;
      Vec even(0);
      Vec odd(0);
      for (; c + 2 * kLanes <= stop; c += 2 * kLanes) {
        even = even + Vec::loadu(row + c);
        odd = odd + Vec::loadu(row + c + kLanes);
      }
      for (; c + kLanes <= stop; c += kLanes) even = even + Vec::loadu(row + c);
      float lanes[kLanes];
      (even + odd).store(lanes);
      for (int64_t half = kLanes / 2; half > 0; half /= 2) {
        for (int64_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
      }
      for (sum += lanes[0]; c < stop; ++c) sum += row[c];
    }
    out.data[r * out.stride] = static_cast<float>(sum);
  }
}

inline void max_rows(Rows out, const Rows* input, int64_t rows, int64_t columns) {
  if (input->repeats) columns = 1;
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = input->data + r * input->stride;
    Vec best(*row);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) best = at::vec::maximum(best, Vec::loadu(row + c));
    for (; c < columns; ++c) best = at::vec::maximum(best, Vec(row[c]));
    float lanes[kLanes];
    best.store(lanes);
    for (const float lane : lanes) best = at::vec::maximum(best, Vec(lane));
    best.store(out.data + r * out.stride, 1);
  }
}

inline Vec plus(Vec a, Vec b) { return a + b; }

inline void sum_columns(Rows out, const Rows* input, int64_t rows, int64_t columns) {
  const Rows sums{out.data, 0, false};
  const Rows both[] = {sums, *input};
  map<plus, 2>(sums, both, rows, columns);
}

inline Loop find_loop(ScalarOp op, bool of_integers, DType dtype) {
  using enum ScalarOp;
  if (op == round) return find_rounding(dtype);
  if (of_integers) return find_integer_loop(op);
  switch (op) {
    case copy: return map<[](Vec a) { return a; }, 1>;
    case neg: return map<[](Vec a) { return a.neg(); }, 1>;
    case abs: return map<[](Vec a) { return a.abs(); }, 1>;
    case sqrt: return map<[](Vec a) { return a.sqrt(); }, 1>;
    case rsqrt: return map<[](Vec a) { return a.rsqrt(); }, 1>;
    case exp: return map<[](Vec a) { return a.exp(); }, 1>;
    case to_integer: return map_plainly<[](float a) { return static_cast<int64_t>(a); }, float>;
    case expm1: return map<[](Vec a) { return a.expm1(); }, 1>;
    case sin: return map<[](Vec a) { return a.sin(); }, 1>;
    case cos: return map<[](Vec a) { return a.cos(); }, 1>;
    case log: return map<[](Vec a) { return a.log(); }, 1>;
    case tanh: return map<[](Vec a) { return a.tanh(); }, 1>;
    case erf: return map<[](Vec a) { return a.erf(); }, 1>;
    case sigmoid: return map<[](Vec a) { return (Vec(1) + a.neg().exp()).reciprocal(); }, 1>;
    case add: return map<plus, 2>;
    case sub: return map<[](Vec a, Vec b) { return a - b; }, 2>;
    case mul: return map<[](Vec a, Vec b) { return a * b; }, 2>;
    case div: return map<[](Vec a, Vec b) { return a / b; }, 2>;
    case max: return map<[](Vec a, Vec b) { return at::vec::maximum(a, b); }, 2>;
    case min: return map<[](Vec a, Vec b) { return at::vec::minimum(a, b); }, 2>;
    case fma: return map<[](Vec a, Vec b, Vec c) { return at::vec::fmadd(a, b, c); }, 3>;
    case eq: return map<[](Vec a, Vec b) { return a.eq(b); }, 2>;
    case ne: return map<[](Vec a, Vec b) { return a.ne(b); }, 2>;
    case lt: return map<[](Vec a, Vec b) { return a.lt(b); }, 2>;
    case le: return map<[](Vec a, Vec b) { return a.le(b); }, 2>;
    case select: return map<[](Vec a, Vec b, Vec c) { return Vec::blendv(b, c, a == Vec(0)); }, 3>;
    case row_sum: return sum_rows;
    case row_max: return max_rows;
    case column_sum: return sum_columns;
    default: return nullptr;
  }
}

inline constexpr Loops kLoops{find_loop, find_transfer, bernoulli};

}  // namespace plait::CPU_CAPABILITY
