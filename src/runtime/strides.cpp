#include "runtime/strides.h"

#include <ATen/Parallel.h>
#include <ATen/TensorUtils.h>

#include <cstring>

#include "runtime/cpu/vector/loops.h"

namespace plait {
namespace {

// Several threads are worth ATen's overhead from here on.
constexpr int64_t kParallelElements = 1 << 16;

// Windows of one shape, as the fewest dimensions that they all share, the innermost first. The first is the target.
struct Walk {
  at::DimVector sizes;
  c10::SmallVector<at::DimVector, 4> strides;

  explicit Walk(c10::ArrayRef<const Window*> windows) : strides(windows.size()) {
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

at::Tensor restrided(at::Tensor tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  // The sizes may be the tensor's own.
  const at::DimVector new_sizes(sizes);
  const at::DimVector new_strides(strides);
  if (tensor.use_count() > 1) {
    tensor = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                      tensor.key_set(), tensor.dtype());
  } else {
    static_cast<void>(at::Tensor(tensor));  // orders this after the reads of whoever let go last (see `is_own`)
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(new_sizes, new_strides, offset);
  return tensor;
}

at::Tensor reshaped(at::Tensor tensor, c10::IntArrayRef sizes) {
  const auto strides = at::detail::computeStride(tensor.sizes(), tensor.strides(), at::DimVector(sizes));
  if (!strides) return tensor.reshape(sizes);
  const int64_t offset = tensor.storage_offset();
  return restrided(std::move(tensor), sizes, *strides, offset);
}

bool try_plain_sum(const Window& target, c10::ArrayRef<Window> parts) {
  const at::Tensor& base = *target.base;
  if (!base.is_cpu() || (parts.size() > 1 && base.scalar_type() != at::kFloat)) return false;
  const int64_t elements = c10::multiply_integers(target.sizes);
  if (elements == 0 || (elements > kParallelElements && at::get_num_threads() > 1)) return false;
  c10::SmallVector<const Window*, 4> windows{&target};
  for (const Window& part : parts) windows.push_back(&part);
  const Walk walk(windows);
  const int64_t columns = walk.sizes[0];
  const int64_t rows = walk.sizes[1];
  if (columns < 8 && elements > 256) return false;

  static const Loop add = loop_for(Primitive::add);
  const int64_t width = base.element_size();
  at::DimVector at(walk.sizes.size());
  const auto start = [&](size_t w) {
    const int64_t offset = std::inner_product(at.begin(), at.end(), walk.strides[w].begin(), windows[w]->offset);
    return static_cast<char*>(windows[w]->base->storage().mutable_data()) + offset * width;
  };
  const auto floats = [&](size_t w) { return Rows{reinterpret_cast<float*>(start(w)), walk.strides[w][1], false}; };
  for (int64_t done = 0; done < elements; done += rows * columns) {
    for (size_t w = 2; w < windows.size(); ++w) {
      const std::array inputs{floats(w == 2 ? 1 : 0), floats(w)};
      add(floats(0), inputs.data(), rows, columns);
    }
    char* to = start(0);
    const char* from = start(1);
    for (int64_t r = 0; r < rows && parts.size() == 1; ++r)
      std::memcpy(to + r * walk.strides[0][1] * width, from + r * walk.strides[1][1] * width, columns * width);
    for (size_t d = 2; d < at.size() && ++at[d] == walk.sizes[d]; ++d) at[d] = 0;
  }
  return true;
}

}  // namespace plait
