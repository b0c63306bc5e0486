// The tensors inside batches, arguments and models' outputs.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>

namespace plait {

// Calls `visit` with a reference to each defined tensor, in order. It looks into tuples, pairs, optionals,
// containers and torch::data::Example, and passes over everything else.
template <typename Value, typename Visit>
void visit_tensors(Value& value, const Visit& visit) {
  using Plain = std::remove_const_t<Value>;
  if constexpr (std::is_same_v<Plain, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) visit_tensors(*value, visit);
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    std::apply([&](auto&... items) { (visit_tensors(items, visit), ...); }, value);
  } else if constexpr (std::ranges::range<Value>) {
    for (auto&& item : value) visit_tensors(item, visit);
  } else if constexpr (requires { typename Plain::DataType; }) {
    visit_tensors(value.data, visit);
    if constexpr (requires { value.target; }) visit_tensors(value.target, visit);
  }
}

template <typename... Values>
std::vector<at::Tensor> tensors_in(const Values&... values) {
  std::vector<at::Tensor> tensors;
  (visit_tensors(values, [&](const at::Tensor& tensor) { tensors.push_back(tensor); }), ...);
  return tensors;
}

}  // namespace plait
