#pragma once

#include <cstdint>
#include <string>

#include "base/shape.h"

namespace plait {

// Numbered as PyTorch numbers its scalar types; the runtime checks that. Types that are not named here pass
// through by number, and take one byte an element.
enum class DType : int8_t {
  absent = -1,  // a result that the op does not make
  uint8 = 0,
  int8 = 1,
  int16 = 2,
  int32 = 3,
  int64 = 4,
  float16 = 5,
  float32 = 6,
  float64 = 7,
  complex32 = 8,
  complex64 = 9,
  complex128 = 10,
  boolean = 11,
  bfloat16 = 15,
  uint16 = 27,
  uint32 = 28,
  uint64 = 29,
};

bool is_named(DType dtype);
int64_t element_bytes(DType dtype);
bool is_floating(DType dtype);
bool is_complex(DType dtype);
// Integers and bool.
bool is_integral(DType dtype);
// The type in which PyTorch's kernels add up elements of `dtype`.
DType accumulation_type(DType dtype);

struct TensorType {
  Shape shape;
  DType dtype = DType::absent;

  int64_t rank() const { return std::ssize(shape); }
  int64_t bytes() const { return product(shape) * element_bytes(dtype); }
  bool operator==(const TensorType&) const = default;
};

std::string to_string(DType dtype);
// Such as "f32[8, 16]".
std::string to_string(const TensorType& type);

}  // namespace plait
