#include "ir/walk.h"

#include <algorithm>
#include <utility>

#include "ir/view.h"

namespace plait {
namespace {

// Here the dimensions are the body's rows, and then its columns.
Shape strides_along(const Shape& sizes, const RowMap& rows, const Geometry& tensor) {
  Shape strides(sizes.size());
  for (size_t d = 0; d < rows.size(); ++d) {
    int64_t stride = tensor.strides[d];
    for (auto dim = rows[d].rbegin(); dim != rows[d].rend(); ++dim)
      strides[*dim] = std::exchange(stride, stride * sizes[*dim]);
  }
  if (tensor.sizes.size() > rows.size() && tensor.sizes.back() > 1) strides.back() = tensor.strides.back();
  return strides;
}

void place_in_whole(const FusionBody& body, const FusionBody::Op& op, int64_t device, Walk::Op& placed) {
  const auto first_of = [&](int64_t size, const Axes& axes) {
    return tile_range(size, tile_count(axes), tile_index(axes, device)).start;
  };
  placed.strides.resize(body.rows.size() + 1);
  placed.strides.back() = op.width.size > 1 ? 1 : 0;
  placed.first_index = first_of(op.width.size, axes_of(op.width.tiling));
  int64_t stride = op.width.size;
  for (auto dims = op.rows.rbegin(); dims != op.rows.rend(); ++dims) {
    for (auto dim = dims->rbegin(); dim != dims->rend(); ++dim) {
      const SubDim& extent = body.rows[*dim];
      placed.first_index += first_of(extent.size, extent.axes) * stride;
      placed.strides[*dim] = std::exchange(stride, stride * extent.size);
    }
  }
}

// Whether its rows are padded to start at multiples of 8 elements, as a GPU's matmul leaves them.
bool has_padded_rows(const Walk::Op& load) {
  return load.columns > 64 && load.columns % 8 != 0 && load.strides.back() == 1 &&
         std::ranges::count(load.strides, ceil_div(load.columns, 8) * 8) > 0;
}

// `place` gives each of the body's dimensions its place in memory, the outermost first. Rows of `padded_columns`
// are padded.
Geometry lay_out(const Shape& shape, const RowMap& rows, const Shape& place, int64_t padded_columns) {
  Shape order = iota(shape.size());
  std::ranges::stable_sort(order, {}, [&](int64_t d) {
    return d == std::ssize(rows) ? place.back() : rows[d].empty() ? -1 : place[rows[d][0]];
  });
  Shape room = permuted(shape, order);
  if (!room.empty() && room.back() == padded_columns) room.back() = ceil_div(padded_columns, 8) * 8;
  return {shape, permuted(contiguous_strides(room), inverse_permutation(order))};
}

}  // namespace

Walk::Walk(const FusionBody& body, std::span<const Geometry> operands, std::span<const Shape> result_shapes,
           int64_t device)
    : ops(body.ops.size()), by_rows(body.by_rows()) {
  Shape extents;
  for (const SubDim& dim : body.rows) extents.push_back(local_size(canonical({dim}), dim.size, device));
  extents.push_back(0);
  int loads = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    const FusionBody::Op& op = body.ops[i];
    ops[i].columns = local_size(op.width.tiling, op.width.size, device);
    if (by_rows || is_result(op.code)) extents.back() = std::max(extents.back(), ops[i].columns);
  }
  const Op* leader = nullptr;
  int64_t most = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    const FusionBody::Op& op = body.ops[i];
    if (op.code == ScalarOp::index || op.code == ScalarOp::bernoulli) place_in_whole(body, op, device, ops[i]);
    if (op.code != ScalarOp::load) continue;
    ops[i].strides = strides_along(extents, op.rows, operands[ops[i].tensor = loads++]);
    int64_t bytes = ops[i].columns * element_bytes(op.dtype);
    for (size_t d = 0; d < extents.size(); ++d) bytes *= extents[d] > 1 && ops[i].strides[d] == 0 ? 0 : 1;
    if (bytes > most) std::tie(leader, most) = std::pair{&ops[i], bytes};
  }

  Shape order = iota(extents.size());
  if (leader != nullptr) {
    std::stable_sort(order.begin(), order.end() - (by_rows ? 1 : 0), [&](int64_t a, int64_t b) {
      return std::pair{extents[a] == 1, leader->strides[a]} > std::pair{extents[b] == 1, leader->strides[b]};
    });
  }
  const Shape place = inverse_permutation(order);
  const int64_t padded_columns = leader != nullptr && has_padded_rows(*leader) ? leader->columns : 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    const FusionBody::Op& op = body.ops[i];
    if (!is_result(op.code)) continue;
    const Shape& shape = result_shapes[ops[i].tensor = static_cast<int>(results.size())];
    results.push_back(op.code == ScalarOp::store ? lay_out(shape, op.rows, place, padded_columns)
                                                 : Geometry{shape, contiguous_strides(shape)});
    if (op.code == ScalarOp::store) ops[i].strides = strides_along(extents, op.rows, results.back());
  }

  // Each of the dimensions that remain takes the strides of the innermost one that is merged into it.
  Shape kept;
  for (const int64_t d : order) {
    const bool is_row = by_rows && d + 1 == std::ssize(extents);
    if (extents[d] == 1 && !is_row) continue;
    const bool merges = !kept.empty() && !is_row && std::ranges::all_of(ops, [&](const Op& op) {
      return op.strides.empty() || op.strides[kept.back()] == op.strides[d] * extents[d];
    });
    merges ? static_cast<void>(sizes.back() *= extents[d]) : sizes.push_back(extents[d]);
    merges ? static_cast<void>(kept.back() = d) : kept.push_back(d);
  }
  const size_t missing = 2 - std::min<size_t>(sizes.size(), 2);
  sizes.insert(sizes.begin(), missing, 1);
  for (size_t i = 0; i < ops.size(); ++i) {
    const FusionBody::Op& op = body.ops[i];
    Op& own = ops[i];
    if (!by_rows) own.columns = sizes.back();
    if (has_strides(op.code)) {
      own.strides = permuted(own.strides, kept);
      own.strides.insert(own.strides.begin(), missing, 0);
      own.varies = own.strides.back() != 0;
    } else if (is_elementwise(op.code) || op.code == ScalarOp::slice) {
      own.varies = std::ranges::any_of(op.inputs, [&](int input) { return input >= 0 && ops[input].varies; });
    } else {
      own.varies = op.code == ScalarOp::join || op.code == ScalarOp::paste;
    }
  }
}

}  // namespace plait
