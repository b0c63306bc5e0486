#include "runtime/kernels/checks.h"

namespace plait {
namespace {

template <typename Type>
const Type& argument(const Node& check, const char* name) {
  return std::get<Type>(check.call->find(name)->value);
}

}  // namespace

CheckedRange::CheckedRange(const Node& check)
    : least(argument<int64_t>(check, "least")),
      greatest(argument<int64_t>(check, "greatest")),
      ignored(argument<int64_t>(check, "ignored")) {}

at::Tensor distinct_elements(const at::Tensor& tensor) {
  at::DimVector sizes(tensor.sizes());
  for (int64_t d = 0; d < tensor.dim(); ++d)
    sizes[d] = tensor.stride(d) == 0 ? std::min<int64_t>(sizes[d], 1) : sizes[d];
  return tensor.as_strided(sizes, tensor.strides()).contiguous();
}

void refuse_index(const BadIndex& bad) {
  refuse_index(argument<std::string>(*bad.check, "message"), argument<bool>(*bad.check, "is_index_error"),
               bad.index);
}

void refuse_index(std::string message, bool is_index_error, int64_t index) {
  if (const size_t place = message.find("{}"); place != std::string::npos)
    message.replace(place, 2, std::to_string(index));
  if (is_index_error) C10_THROW_ERROR(IndexError, message);
  C10_THROW_ERROR(Error, message);
}

}  // namespace plait
