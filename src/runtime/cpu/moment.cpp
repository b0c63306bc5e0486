// plait::moment in one pass over the operand, with no copy in float64.
#include <ATen/Dispatch.h>
#include <ATen/TensorIterator.h>

#include "runtime/cpu/backend.h"

namespace plait::cpu {
namespace {

// The tensors are the sums, the elements and their centres.
template <typename Element, bool squares>
void add_run(char** data, const int64_t* steps, int64_t count) {
  const auto term = [](Element x, double centre) {
    const double distance = static_cast<double>(x) - centre;
    return squares ? distance * distance : distance;
  };
  auto* sums = reinterpret_cast<double*>(data[0]);
  const auto* elements = reinterpret_cast<const Element*>(data[1]);
  const auto* centres = reinterpret_cast<const double*>(data[2]);
  if (steps[0] == 0 && steps[1] == sizeof(Element)) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += term(elements[i], *centres);
    *sums += sum;
    return;
  }
  const auto step = [&]<typename Type>(int tensor, const Type*) { return steps[tensor] / int64_t{sizeof(Type)}; };
  for (int64_t i = 0; i < count; ++i)
    sums[i * step(0, sums)] += term(elements[i * step(1, elements)], centres[i * step(2, centres)]);
}

}  // namespace

void moment(Frame& frame) {
  const at::Tensor& x = frame.operands[0];
  const bool squares = frame.operands.size() > 1;
  const at::Tensor& sums = frame.results[0] = frame.new_result().zero_();
  const at::Tensor centres = squares ? frame.operands[1] : sums.new_zeros({});
  at::TensorIterator runs = at::TensorIteratorConfig()
                                .set_check_mem_overlap(false)
                                .check_all_same_dtype(false)
                                .resize_outputs(false)
                                .is_reduction(true)
                                .add_output(sums)
                                .add_const_input(x)
                                .add_const_input(centres)
                                .build();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "moment", [&] {
    const auto add = squares ? add_run<scalar_t, true> : add_run<scalar_t, false>;
    const auto loop = [=](char** data, const int64_t* steps, int64_t count, int64_t rows) {
      for (int64_t row = 0; row < rows; ++row) {
        std::array starts{data[0] + row * steps[3], data[1] + row * steps[4], data[2] + row * steps[5]};
        add(starts.data(), steps, count);
      }
    };
    runs.serial_for_each(loop, {0, runs.numel()});
  });
}

}  // namespace plait::cpu
