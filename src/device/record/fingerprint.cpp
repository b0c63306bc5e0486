#include "device/record/fingerprint.h"

#include <bit>

#include "base/hash.h"

namespace plait {
namespace {

uint64_t hash_of_number(const c10::IValue& number) {
  if (number.isTensor()) return hash_of(number.toTensor());
  const c10::Scalar scalar = number.toScalar();
  if (number.isInt()) return scalar.toLong();
  const c10::complex<double> value = scalar.toComplexDouble();
  return mix(std::bit_cast<uint64_t>(value.real()), std::bit_cast<uint64_t>(value.imag()));
}

}  // namespace

uint64_t hash_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  Key key{static_cast<int64_t>(dense.scalar_type()),
          static_cast<int64_t>(hash_bytes(dense.const_data_ptr(), dense.nbytes()))};
  append_list(key, dense.sizes());
  return hash_of(key);
}

uint64_t fingerprint_of(const Signature& signature, const Lazies& operands, const Scalars& scalars) {
  uint64_t fingerprint = signature.id;
  for (const LazyPtr& operand : operands) fingerprint = mix(fingerprint, operand->fingerprint);
  for (const c10::IValue& scalar : scalars) fingerprint = mix(fingerprint, hash_of_number(scalar));
  return fingerprint;
}

}  // namespace plait
