#include "runtime/cuda/kernel_shape.h"

#include <algorithm>
#include <bit>

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kElementsPerThread = 8;
constexpr size_t kLightOps = 64;
// Each of more threads would have too few registers.
constexpr int kMaxLanes = 512;

// Loads are 16 bytes wide for the narrowest floating dtype.
int widest_vector(const FusionBody& body, const Walk& walk) {
  int64_t vector = kWidestVector / 2;
  for (size_t i = 0; i < body.ops.size(); ++i) {
    if (has_strides(body.ops[i].code) && walk.ops[i].varies && element_bytes(body.ops[i].dtype) == 2)
      vector = kWidestVector;
  }
  for (size_t i = 0; i < body.ops.size(); ++i) {
    const FusionBody::Op& op = body.ops[i];
    if ((op.code == ScalarOp::load || op.code == ScalarOp::store) && is_dense(op, walk.ops[i])) {
      for (size_t d = 0; d + 1 < walk.sizes.size(); ++d) vector = std::gcd(vector, walk.ops[i].strides[d]);
    }
    if (op.code == ScalarOp::join) vector = std::gcd(vector, walk.ops[op.inputs[0]].columns);
    if (op.code == ScalarOp::paste) vector = std::gcd(vector, walk.ops[op.inputs[1]].columns);
  }
  return static_cast<int>(vector);
}

// The most lanes that leave few of them idle in a row's last tile.
int lanes_for_tiles(int64_t needed) {
  if (needed <= kWarp) return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(needed)));
  int lanes = kThreads;
  while (lanes > kWarp && ceil_div(needed, lanes) * lanes > needed + needed / 16) lanes /= 2;
  return lanes;
}

}  // namespace

bool is_dense(const FusionBody::Op& op, const Walk::Op& placed) {
  if (placed.strides.back() != 1) return false;
  const auto is_even = [](int64_t number) { return number % 2 == 0; };
  return op.code != ScalarOp::bernoulli ||
         (is_even(placed.first_index) && std::all_of(placed.strides.begin(), placed.strides.end() - 1, is_even));
}

bool has_many_rows(const Walk& walk) { return walk.row_count() >= int64_t{1} << 30; }

KernelShape::KernelShape(const FusionBody& body, const Walk& walk, int alignment)
    : vector(std::min(alignment, widest_vector(body, walk))),
      chunks(kElementsPerThread / vector),
      column_sums(static_cast<int>(std::ranges::count(body.ops, ScalarOp::column_sum, &FusionBody::Op::code))),
      totals(static_cast<int>(std::ranges::count(body.ops, ScalarOp::total, &FusionBody::Op::code))) {
  const int64_t needed = std::max<int64_t>(ceil_div(walk.sizes.back(), kElementsPerThread), 1);
  const bool is_flat = !walk.by_rows && walk.row_count() == 1;
  int64_t widest_result = 1;
  for (size_t i = 0; i < body.ops.size(); ++i) {
    if (is_result(body.ops[i].code)) widest_result = std::max(widest_result, walk.ops[i].columns);
  }
  if (std::ranges::none_of(body.ops, reduces_row, &FusionBody::Op::code)) {
    const bool is_light = vector >= 4 && body.operand_count() <= 2 && body.result_count() <= 2 &&
                          body.ops.size() <= kLightOps &&
                          std::ranges::none_of(body.ops, [](const FusionBody::Op& op) {
                            return moves_columns(op.code) || op.code == ScalarOp::bernoulli || op.is_integer;
                          });
    // So few loads must be in flight from many threads, or several from each.
    if (is_light && column_sums > 0) least_blocks = 4;
    if (is_light && is_flat && totals > 0) chunks *= 2;
    // Short tiles leave a sum over rows few blocks for each column.
    lanes = is_flat ? kThreads
                    : std::min(lanes_for_tiles(ceil_div(widest_result, kElementsPerThread)),
                               column_sums > 0 ? kWarp : kThreads);
  } else if (needed <= 2 * int64_t{kMaxLanes}) {
    rows = Rows::resident;
    const int rounds = needed > kMaxLanes ? 2 : 1;
    chunks *= rounds;
    lanes = needed <= kWarp ? lanes_for_tiles(needed)
                            : static_cast<int>(ceil_div(needed, int64_t{rounds} * kWarp)) * kWarp;
  } else {
    rows = Rows::streamed;
    chunks *= vector >= 4 ? 2 : 1;
    lanes = kMaxLanes;
  }
  lines = std::max(kThreads / lanes, 1);

  key = {vector, chunks, lanes, std::ssize(walk.sizes), is_flat ? 1 : 0, has_many_rows(walk) ? 1 : 0};
  for (size_t i = 0; i < body.ops.size(); ++i) {
    const Walk::Op& placed = walk.ops[i];
    if (walk.by_rows) key.push_back(placed.columns);
    for (const int64_t stride : placed.strides) key.push_back(stride == 0 ? 0 : 1);
    if (has_strides(body.ops[i].code)) key.push_back(is_dense(body.ops[i], placed) ? 1 : 0);
  }
}

}  // namespace plait::cuda
