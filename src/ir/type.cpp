#include "ir/type.h"

#include "base/message.h"

namespace plait {
namespace {

struct Traits {
  const char* name;
  int64_t bytes;
  char family;  // integral, floating, complex, absent, or other
};

Traits traits(DType dtype) {
  switch (dtype) {
    case DType::absent: return {"absent", 0, 'a'};
    case DType::boolean: return {"bool", 1, 'i'};
    case DType::uint8: return {"u8", 1, 'i'};
    case DType::uint16: return {"u16", 2, 'i'};
    case DType::uint32: return {"u32", 4, 'i'};
    case DType::uint64: return {"u64", 8, 'i'};
    case DType::int8: return {"i8", 1, 'i'};
    case DType::int16: return {"i16", 2, 'i'};
    case DType::int32: return {"i32", 4, 'i'};
    case DType::int64: return {"i64", 8, 'i'};
    case DType::float16: return {"f16", 2, 'f'};
    case DType::bfloat16: return {"bf16", 2, 'f'};
    case DType::float32: return {"f32", 4, 'f'};
    case DType::float64: return {"f64", 8, 'f'};
    case DType::complex32: return {"c32", 4, 'c'};
    case DType::complex64: return {"c64", 8, 'c'};
    case DType::complex128: return {"c128", 16, 'c'};
  }
  return {"byte", 1, 'o'};
}

}  // namespace

bool is_named(DType dtype) { return traits(dtype).family != 'o'; }
int64_t element_bytes(DType dtype) { return traits(dtype).bytes; }
bool is_floating(DType dtype) { return traits(dtype).family == 'f'; }
bool is_complex(DType dtype) { return traits(dtype).family == 'c'; }
bool is_integral(DType dtype) { return traits(dtype).family == 'i'; }

DType accumulation_type(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 ? DType::float32 : dtype;
}

std::string to_string(DType dtype) { return traits(dtype).name; }
std::string to_string(const TensorType& type) { return to_string(type.dtype) + bracketed(type.shape); }

}  // namespace plait
