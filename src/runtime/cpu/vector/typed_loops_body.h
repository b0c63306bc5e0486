// The loops over what is not float32: other dtypes' elements, integers and random bits. They are plain C++ that the
// compiler vectorises, and each file that includes this gets its own.
#pragma once

#include <c10/util/Half.h>

#include <utility>

#include "ir/type.h"
#include "runtime/cpu/vector/loops.h"

namespace plait::CPU_CAPABILITY {

// These call no function of another namespace, whose code the linker could take from any instruction set.
struct Brain {
  uint16_t bits;

  static Brain from(float x) {
    const auto whole = __builtin_bit_cast(uint32_t, x);
    return {static_cast<uint16_t>(
        x != x ? 0x7fc0 : (whole + 0x7fff + (whole >> 16 & 1)) >> 16)};  // NOLINT(misc-redundant-expression)
  }
  float value() const { return __builtin_bit_cast(float, static_cast<uint32_t>(bits) << 16); }
};

struct Half {
  uint16_t bits;

  [[gnu::flatten]] static Half from(float x) { return {c10::Half(x).x}; }
  [[gnu::flatten]] float value() const { return c10::Half(bits, c10::Half::from_bits()); }
};

template <typename Stored, typename Held>
struct Plain {
  Stored element;

  static Plain from(Held x) { return {static_cast<Stored>(x)}; }
  Held value() const { return static_cast<Held>(element); }
};

struct Bool {
  uint8_t byte;

  static Bool from(float x) { return {static_cast<uint8_t>(x != 0 ? 1 : 0)}; }
  float value() const { return byte != 0 ? 1 : 0; }
};

template <typename Element, bool stores>
void transfer(Rows row, void* tensor, int64_t step, int64_t columns) {
  auto* values = reinterpret_cast<decltype(Element().value())*>(row.data);
  auto* elements = static_cast<Element*>(tensor);
  const auto move = [&](int64_t element, int64_t value) {
    if constexpr (stores) {
      elements[element] = Element::from(values[value]);
    } else {
      values[value] = elements[element].value();
    }
  };
  if (step == 1 && !row.repeats) {
#pragma omp simd
    for (int64_t c = 0; c < columns; ++c) move(c, c);
  } else {
    for (int64_t c = 0; c < columns; ++c) move(c * step, row.repeats ? 0 : c);
  }
}

template <typename Result>
Result with_element(DType dtype, const auto& choose) {
  switch (dtype) {
    case DType::bfloat16: return choose(Brain());
    case DType::float16: return choose(Half());
    case DType::boolean: return choose(Bool());
    case DType::uint8: return choose(Plain<uint8_t, int64_t>());
    case DType::int8: return choose(Plain<int8_t, int64_t>());
    case DType::int16: return choose(Plain<int16_t, int64_t>());
    case DType::int32: return choose(Plain<int32_t, int64_t>());
    case DType::int64: return choose(Plain<int64_t, int64_t>());
    default: return choose(Plain<float, float>());
  }
}

inline Copier find_transfer(DType dtype, bool stores) {
  return with_element<Copier>(dtype, [&]<typename Element>(Element) {
    return stores ? transfer<Element, true> : transfer<Element, false>;
  });
}

template <typename Type>
struct Source {
  const Type* data;
  int64_t step;

  Source(const Rows& rows, int64_t r)
      : data(reinterpret_cast<const Type*>(rows.data) + r * rows.stride), step(rows.repeats ? 0 : 1) {}
};

// `function` takes the types `In`.
template <auto function, typename... In>
void map_plainly(Rows out, const Rows* inputs, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    auto* row = reinterpret_cast<decltype(function(In()...))*>(out.data) + r * out.stride;
    [&]<size_t... i>(std::index_sequence<i...>) {
      [&](const Source<In>... sources) {
        if (((sources.step == 1) && ...)) {
#pragma omp simd
          for (int64_t c = 0; c < columns; ++c) row[c] = function(sources.data[c]...);
        } else {
          for (int64_t c = 0; c < columns; ++c) row[c] = function(sources.data[c * sources.step]...);
        }
      }(Source<In>(inputs[i], r)...);
    }(std::index_sequence_for<In...>());
  }
}

template <typename Element>
auto rounded(decltype(Element().value()) x) {
  return Element::from(x).value();
}

inline Loop find_rounding(DType dtype) {
  return with_element<Loop>(
      dtype, []<typename Element>(Element) { return map_plainly<rounded<Element>, decltype(Element().value())>; });
}

// Unsigned arithmetic wraps round, as PyTorch's does.
inline Loop find_integer_loop(ScalarOp op) {
  using enum ScalarOp;
  using I = int64_t;
  using U = uint64_t;
  switch (op) {
    case copy: return map_plainly<[](I a) { return a; }, I>;
    case to_real: return map_plainly<[](I a) { return static_cast<float>(a); }, I>;
    case neg: return map_plainly<[](U a) { return -a; }, U>;
    case abs: return map_plainly<[](U a) { return static_cast<I>(a) < 0 ? -a : a; }, U>;
    case add: return map_plainly<[](U a, U b) { return a + b; }, U, U>;
    case sub: return map_plainly<[](U a, U b) { return a - b; }, U, U>;
    case mul: return map_plainly<[](U a, U b) { return a * b; }, U, U>;
    case max: return map_plainly<[](I a, I b) { return a < b ? b : a; }, I, I>;
    case min: return map_plainly<[](I a, I b) { return a < b ? a : b; }, I, I>;
    case eq: return map_plainly<[](I a, I b) { return a == b ? 1.0F : 0.0F; }, I, I>;
    case ne: return map_plainly<[](I a, I b) { return a != b ? 1.0F : 0.0F; }, I, I>;
    case lt: return map_plainly<[](I a, I b) { return a < b ? 1.0F : 0.0F; }, I, I>;
    case le: return map_plainly<[](I a, I b) { return a <= b ? 1.0F : 0.0F; }, I, I>;
    case fma: return map_plainly<[](U a, U b, U c) { return a * b + c; }, U, U, U>;
    case select: return map_plainly<[](float a, I b, I c) { return a != 0 ? b : c; }, float, I, I>;
    default: return nullptr;
  }
}

// A counter gives two elements. Each word lies in 64 bits, so that a vector's products need no shuffling.
inline void bernoulli(float* out, Chance chance, int64_t first, int64_t step, int64_t count) {
  constexpr int64_t kCounters = 32;
  constexpr uint64_t kLow = 0xffffffff;
  const auto seed = static_cast<uint64_t>(chance.seed);
  const auto call = static_cast<uint64_t>(chance.call);
  for (int64_t done = 0; done < count;) {
    const int64_t start = first + done * step;
    uint64_t a[kCounters];
    uint64_t b[kCounters];
    uint64_t c[kCounters];
    uint64_t d[kCounters];
    for (int64_t k = 0; k < kCounters; ++k) {
      const auto counter = static_cast<uint64_t>(step == 1 ? start / 2 + k : (start + k * step) / 2);
      a[k] = counter & kLow, b[k] = counter >> 32, c[k] = call & kLow, d[k] = call >> 32;
    }
    for (uint64_t round = 0; round < 10; ++round) {
      const uint64_t left = (seed + round * 0x9E3779B9) & kLow;
      const uint64_t right = ((seed >> 32) + round * 0xBB67AE85) & kLow;
#pragma omp simd
      for (int64_t k = 0; k < kCounters; ++k) {
        const uint64_t x = (a[k] & kLow) * 0xD2511F53;
        const uint64_t y = (c[k] & kLow) * 0xCD9E8D57;
        a[k] = y >> 32 ^ b[k] ^ left, b[k] = y & kLow, c[k] = x >> 32 ^ d[k] ^ right, d[k] = x & kLow;
      }
    }
    float both[2 * kCounters];
#pragma omp simd
    for (int64_t k = 0; k < kCounters; ++k) {
      both[2 * k] = static_cast<int64_t>(a[k] << 20 | b[k] >> 12) < chance.threshold ? 1 : 0;
      both[2 * k + 1] = static_cast<int64_t>(c[k] << 20 | d[k] >> 12) < chance.threshold ? 1 : 0;
    }
    if (step == 1) {
      for (int64_t k = start % 2; k < 2 * kCounters && done < count; ++k) out[done++] = both[k];
    } else {
      for (int64_t k = 0; k < kCounters && done < count; ++k) out[done++] = both[2 * k + (start + k * step) % 2];
    }
  }
}

}  // namespace plait::CPU_CAPABILITY
