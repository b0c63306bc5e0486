#include "runtime/cpu/plain_sum.h"

#include <ATen/Parallel.h>

#include <cstring>

#include "ir/type.h"
#include "runtime/cpu/vector/loops.h"

namespace plait::cpu {
namespace {

// Several threads are worth ATen's overhead from here on.
constexpr int64_t kParallelElements = 1 << 16;

// Windows of one shape, as the fewest dimensions that they all share, the innermost first. The first is the target.
struct Runs {
  at::DimVector sizes;
  c10::SmallVector<at::DimVector, 4> strides;

  explicit Runs(c10::ArrayRef<const Window*> windows) : strides(windows.size()) {
    const Window& target = *windows[0];
    at::DimVector order;
    for (int64_t d = 0; d < std::ssize(target.sizes); ++d) {
      if (target.sizes[d] != 1) order.push_back(d);
    }
    std::ranges::sort(order, {}, [&](int64_t d) { return target.strides[d]; });
    add(1, [](size_t /*window*/) { return 1; });
    for (const int64_t d : order) add(target.sizes[d], [&](size_t w) { return windows[w]->strides[d]; });
    if (sizes.size() == 1) sizes.push_back(1);
    for (at::DimVector& own : strides) own.resize(sizes.size());
  }

  void add(int64_t size, const auto& stride_of) {
    bool merges = !sizes.empty();
    for (size_t w = 0; merges && w < strides.size(); ++w) merges = stride_of(w) == strides[w].back() * sizes.back();
    if (merges) {
      sizes.back() *= size;
      return;
    }
    sizes.push_back(size);
    for (size_t w = 0; w < strides.size(); ++w) strides[w].push_back(stride_of(w));
  }
};

}  // namespace

bool try_plain_sum(const Window& target, c10::ArrayRef<Window> parts) {
  const at::Tensor& base = *target.base;
  const auto is_here = [&](const Window& part) {
    return part.base->is_cpu() && part.base->dtype() == base.dtype();
  };
  if (!is_here(target) || !std::ranges::all_of(parts, is_here) ||
      (parts.size() > 1 && base.scalar_type() != at::kFloat))
    return false;
  const int64_t elements = c10::multiply_integers(target.sizes);
  if (elements == 0 || (elements > kParallelElements && at::get_num_threads() > 1)) return false;
  c10::SmallVector<const Window*, 4> windows{&target};
  for (const Window& part : parts) windows.push_back(&part);
  const Runs runs(windows);
  const int64_t columns = runs.sizes[0];
  const int64_t rows = runs.sizes[1];
  if (columns < 8 && elements > 256) return false;

  static const Loop add = loops().find(ScalarOp::add, false, DType::float32);
  const int64_t width = base.element_size();
  at::DimVector at(runs.sizes.size());
  const auto start = [&](size_t w) {
    const int64_t offset = std::inner_product(at.begin(), at.end(), runs.strides[w].begin(), windows[w]->offset);
    return static_cast<char*>(windows[w]->base->storage().mutable_data()) + offset * width;
  };
  const auto floats = [&](size_t w) { return Rows{reinterpret_cast<float*>(start(w)), runs.strides[w][1], false}; };
  for (int64_t done = 0; done < elements; done += rows * columns) {
    for (size_t w = 2; w < windows.size(); ++w) {
      const std::array inputs{floats(w == 2 ? 1 : 0), floats(w)};
      add(floats(0), inputs.data(), rows, columns);
    }
    char* to = start(0);
    const char* from = start(1);
    for (int64_t r = 0; r < rows && parts.size() == 1; ++r)
      std::memcpy(to + r * runs.strides[0][1] * width, from + r * runs.strides[1][1] * width, columns * width);
    for (size_t d = 2; d < at.size() && ++at[d] == runs.sizes[d]; ++d) at[d] = 0;
  }
  return true;
}

}  // namespace plait::cpu
