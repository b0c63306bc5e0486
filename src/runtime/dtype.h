// Between the compiler's element types and PyTorch's.
#pragma once

#include <c10/core/ScalarType.h>

#include "ir/type.h"

namespace plait {

constexpr c10::ScalarType to_torch(DType dtype) { return static_cast<c10::ScalarType>(dtype); }
constexpr DType from_torch(c10::ScalarType dtype) { return static_cast<DType>(dtype); }

static_assert(to_torch(DType::uint8) == c10::kByte && to_torch(DType::int64) == c10::kLong &&
              to_torch(DType::float16) == c10::kHalf && to_torch(DType::float64) == c10::kDouble &&
              to_torch(DType::complex128) == c10::kComplexDouble && to_torch(DType::boolean) == c10::kBool &&
              to_torch(DType::bfloat16) == c10::kBFloat16 && to_torch(DType::uint16) == c10::kUInt16 &&
              to_torch(DType::uint64) == c10::kUInt64);

}  // namespace plait
