// Ops that treat each row, matrix or image by itself: scans, sorts, pooling, padding, resampling.
#include <algorithm>

#include "compiler/ops/families.h"

namespace plait::rules {

Shape other_dims(const Shape& dims, int64_t rank) {
  Shape others = iota(rank);
  std::erase_if(others, [&](int64_t d) { return std::ranges::count(dims, d) > 0; });
  return others;
}

Rule along(const Op& op, const Shape& dims, Split split) {
  Rule rule(op);
  const int64_t rank = op.slot(0).rank();
  std::vector<Slot> tensors = op.operands_and_results();
  std::erase_if(tensors, [&](const Slot& tensor) { return tensor.rank() != rank; });
  for (int64_t d = 0; d < rank; ++d) {
    rule.tie(sites_at(tensors, d), std::ranges::count(dims, d) > 0 ? split : Split::free);
  }
  return rule;
}

namespace {

RuleMaker along_argument(const std::string& name) {
  return [=](const Op& op) -> std::optional<Rule> {
    const Shape dims = op.dims(name, op.slot(0).rank());
    // Without dimensions, `roll` works on the flattened tensor.
    if (dims.empty() && op.family() == "roll") return std::nullopt;
    return along(op, dims);
  };
}

// All but the last `count` dimensions are a batch.
RuleMaker before_last(int64_t count) {
  return [=](const Op& op) -> std::optional<Rule> {
    const int64_t rank = op.slot(0).rank();
    Rule rule = along(op, other_dims(iota(std::max<int64_t>(rank - count, 0)), rank));
    if (op.has("input_size")) rule.localize("input_size", op.result());
    return rule;
  };
}

// The same for ops whose tensors differ in rank, and which may refuse their data.
RuleMaker batch_before_last(int64_t count) {
  return [=](const Op& op) -> std::optional<Rule> {
    Rule rule(op);
    rule.may_fail = true;
    std::vector<Slot> tensors = op.operands_and_results();
    // Results that were not asked for are empty.
    std::erase_if(tensors, [](const Slot& tensor) { return tensor.type.shape == Shape{0}; });
    for (int64_t d = 0; d < op.slot(0).rank() - count; ++d) rule.tie(sites_at(tensors, d));
    return rule;
  };
}

// The batches of the two matrices broadcast.
std::optional<Rule> solve_triangular(const Op& op) {
  Rule rule(op);
  for (int64_t d = -op.result().rank(); d < -2; ++d) rule.tie_broadcast(sites_at(op.operands_and_results(), d));
  return rule;
}

// The ops named by filling in 1, 2 and 3 for '#', with their backward ops.
void add_spatial(OpTable& table, const OpTable::Names& patterns) {
  for (const std::string& pattern : patterns) {
    for (int count = 1; count <= 3; ++count) {
      std::string name = pattern;
      std::ranges::replace(name, '#', static_cast<char>('0' + count));
      table.add({name, name + "_backward"}, before_last(count));
    }
  }
}

}  // namespace

void add_rows(OpTable& table) {
  table.add({"cumsum", "cumprod", "_logcumsumexp", "_cummax_helper", "_cummin_helper", "sort", "topk", "glu",
             "glu_backward", "narrow_copy", "linalg_cross", "_fft_c2c", "_fft_r2c", "_fft_c2r"},
            along_argument("dim"));
  table.add({"flip", "roll"}, along_argument("dims"));
  table.add({"tril", "triu"}, before_last(2));
  table.add(
      {"linalg_cholesky_ex", "linalg_inv_ex", "linalg_lu_factor_ex", "linalg_lu", "linalg_qr", "_linalg_svd",
       "_linalg_eigh", "_linalg_det", "_linalg_slogdet", "linalg_matrix_exp", "cholesky_inverse", "max_unpool2d"},
      batch_before_last(2));
  table.add({"linalg_solve_triangular"}, solve_triangular);
  table.add({"channel_shuffle"}, [](const Op& op) { return std::optional(along(op, {1})); });
  table.add({"max_unpool3d"}, batch_before_last(3));
  table.add({"grid_sampler_2d", "grid_sampler_2d_backward"}, batch_before_last(3));
  table.add({"grid_sampler_3d", "grid_sampler_3d_backward"}, batch_before_last(4));
  table.add({"pixel_shuffle", "pixel_unshuffle"}, before_last(3));

  add_spatial(table, {"avg_pool#d", "max_pool#d_with_indices", "_adaptive_avg_pool#d", "adaptive_max_pool#d",
                      "reflection_pad#d", "replication_pad#d", "upsample_nearest#d", "_upsample_nearest_exact#d"});
  table.add({"upsample_linear1d", "upsample_linear1d_backward"}, before_last(1));
  table.add({"upsample_bilinear2d", "upsample_bilinear2d_backward", "upsample_bicubic2d",
             "upsample_bicubic2d_backward", "_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward",
             "_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"},
            before_last(2));
  table.add({"upsample_trilinear3d", "upsample_trilinear3d_backward"}, before_last(3));
}

}  // namespace plait::rules
