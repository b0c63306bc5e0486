#include "ir/view.h"

#include <algorithm>

namespace plait {
namespace {

struct Run {
  int64_t size;
  int64_t stride;
};

// One dimension of the grid, with the part of it that the view takes.
struct Cut {
  int64_t size;
  int64_t unit;
  int64_t start;
  int64_t length;
  int64_t step;
};

std::vector<Run> merged_runs(const Shape& sizes, const Shape& strides) {
  std::vector<Run> runs;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    if (!runs.empty() && runs.back().stride == sizes[d] * strides[d]) {
      runs.back() = {runs.back().size * sizes[d], strides[d]};
    } else {
      runs.push_back({sizes[d], strides[d]});
    }
  }
  return runs;
}

std::optional<std::vector<Cut>> cut_grid(const std::vector<Run>& runs, int64_t total, int64_t offset) {
  std::vector<Cut> cuts;
  int64_t outer = total;
  for (const Run& run : runs) {
    const int64_t unit = std::gcd(run.stride, outer);
    const Cut cut{outer / unit, unit, offset / unit, run.size, run.stride / unit};
    if (cut.start + (cut.length - 1) * cut.step >= cut.size) return std::nullopt;
    cuts.push_back(cut);
    offset %= unit;
    outer = unit;
  }
  if (outer > 1) cuts.push_back({outer, 1, offset, 1, 1});
  return cuts;
}

// A sliced dimension cannot stay split, so a slice should touch as few of the base's dimensions as it can.
void separate_at(std::vector<Cut>& cuts, int64_t base_stride) {
  const auto cut = std::ranges::find_if(cuts, [&](const Cut& c) {
    return c.unit < base_stride && base_stride < c.unit * c.size && base_stride % c.unit == 0 &&
           c.unit * c.size % base_stride == 0;
  });
  if (cut == cuts.end()) return;
  const int64_t block = base_stride / cut->unit;
  Cut major{cut->size / block, base_stride, cut->start / block, 1, 1};
  Cut minor{block, cut->unit, cut->start % block, cut->length, cut->step};
  if (cut->step == 1 && minor.start == 0 && cut->length % block == 0) {
    major.length = cut->length / block;
    minor.length = block;
  } else if (minor.start + (minor.length - 1) * minor.step >= block) {
    return;
  }
  *cut = minor;
  cuts.insert(cut, major);
}

}  // namespace

Shape stride_order(const Shape& sizes, const Shape& strides) {
  Shape order = iota(sizes.size());
  Shape places = order;
  std::erase_if(places, [&](int64_t d) { return sizes[d] == 1 || strides[d] == 0; });
  Shape sorted = places;
  std::ranges::stable_sort(sorted, std::greater<>(), [&](int64_t d) { return strides[d]; });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (size_t d = sizes.size(); d-- > 1;) strides[d - 1] = strides[d] * std::max<int64_t>(sizes[d], 1);
  return strides;
}

size_t shared_leading_dims(const Shape& base, const Shape& sizes, const Shape& strides, int64_t offset) {
  const Shape base_strides = contiguous_strides(base);
  int64_t reach = offset;
  for (size_t d = 0; d < sizes.size(); ++d) reach += (sizes[d] - 1) * strides[d];
  size_t d = 0;
  for (; d < std::min(base.size(), sizes.size()) && sizes[d] == base[d] &&
         (sizes[d] == 1 || strides[d] == base_strides[d]);
       ++d) {
    reach -= (sizes[d] - 1) * strides[d];
    if (reach >= base_strides[d]) break;
  }
  return d;
}

std::optional<ViewPath> decode_view(const Shape& base_sizes, const Shape& base_strides, const Shape& sizes,
                                    const Shape& strides, int64_t offset) {
  ViewPath path;
  path.memory_order = stride_order(base_sizes, base_strides);
  const Shape view_order = stride_order(sizes, strides);
  path.order = inverse_permutation(view_order);
  for (const int64_t d : view_order) path.packed.push_back(strides[d] == 0 ? 1 : sizes[d]);

  auto cuts = cut_grid(merged_runs(path.packed, permuted(strides, view_order)), product(base_sizes), offset);
  if (!cuts) return std::nullopt;
  for (const int64_t d : path.memory_order) separate_at(*cuts, base_strides[d]);
  for (const Cut& cut : *cuts) {
    path.grid.push_back(cut.size);
    path.window.push_back(cut.length);
    path.starts.push_back(cut.start);
    path.steps.push_back(cut.step);
  }
  return path;
}

}  // namespace plait
