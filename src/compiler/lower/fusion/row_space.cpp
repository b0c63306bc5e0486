#include "compiler/lower/fusion/row_space.h"

#include <algorithm>

namespace plait {

RowSpace::RowSpace(const Value& first) {
  for (int64_t d = 0; d + 1 < first.type.rank(); ++d) {
    const Tiling& tiling = first.sharding.dims[d];
    Shape& own = first_.emplace_back();
    for (const SubDim& extent : tiling.empty() ? Tiling{{first.type.shape[d], {}}} : tiling) {
      // One of size 1 is in no map. If it is split, it leaves some devices without rows.
      if (extent.size > 1) own.push_back(std::ssize(dims_));
      if (extent.size > 1 || !extent.axes.empty()) dims_.push_back({extent});
    }
    row_count_ *= first.type.shape[d];
  }
}

bool RowSpace::is_full(const RowMap& map) const {
  int64_t rows = 1;
  for (const Shape& dims : map) {
    for (const int64_t dim : dims) rows *= dims_[dim].extent.size;
  }
  return rows == row_count_;
}

void RowSpace::append_finest(Shape& dims, int64_t dim) const {
  if (dims_[dim].parts.empty()) dims.push_back(dim);
  for (const int64_t part : dims_[dim].parts) append_finest(dims, part);
}

RowMap RowSpace::finest(const RowMap& map) const {
  RowMap result(map.size());
  for (size_t d = 0; d < map.size(); ++d) {
    for (const int64_t dim : map[d]) append_finest(result[d], dim);
  }
  return result;
}

bool RowSpace::cut(int64_t dim, int64_t major_size) {
  const SubDim whole = dims_[dim].extent;
  if (whole.size % major_size != 0) return false;
  const Shape sizes{major_size, whole.size / major_size};
  const Tiling tiling = canonical({whole});
  const std::vector<Tiling> parts = split_dim(tiling, sizes);
  if (parts[0].size() > 1 || parts[1].size() > 1 || merge_dims(parts, sizes) != tiling) return false;
  dims_[dim].parts = {std::ssize(dims_), std::ssize(dims_) + 1};
  for (const int i : {0, 1}) dims_.push_back({{sizes[i], axes_of(parts[i])}});
  return true;
}

std::optional<RowMap> RowSpace::reshaped(const RowMap& map, const Shape& shape) {
  Shape left;
  for (const Shape& dims : finest(map)) left.insert(left.end(), dims.begin(), dims.end());
  std::ranges::reverse(left);
  RowMap result(shape.size() - 1);
  for (size_t d = 0; d < result.size(); ++d) {
    for (int64_t size = shape[d]; size > 1; size /= dims_[result[d].back()].extent.size) {
      const int64_t next = left.back();
      const bool fits = size % dims_[next].extent.size == 0;
      if (!fits && !cut(next, size)) return std::nullopt;
      result[d].push_back(fits ? next : dims_[next].parts[0]);
      left.pop_back();
      if (!fits) left.push_back(dims_[next].parts[1]);
    }
  }
  return result;
}

void RowSpace::number_rows(FusionBody& body) const {
  Shape order;
  for (const Shape& dims : finest(first_)) order.insert(order.end(), dims.begin(), dims.end());
  for (int64_t dim = 0; dim < std::ssize(dims_); ++dim) {
    if (dims_[dim].extent.size == 1) order.push_back(dim);
  }
  for (const int64_t dim : order) body.rows.push_back(dims_[dim].extent);
  for (FusionBody::Op& op : body.ops) {
    op.rows = finest(op.rows);
    for (Shape& dims : op.rows) {
      for (int64_t& dim : dims) dim = std::ranges::find(order, dim) - order.begin();
    }
  }
}

}  // namespace plait
