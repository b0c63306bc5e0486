// EmbeddingBag as a lookup and a reduction by bag, which can be split and are differentiated like any ops.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>

#include "device/torch/ops/ops.h"
#include "runtime/dtype.h"

namespace plait {
namespace {

using at::Tensor;
using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// ATen's numbers for `mode`.
constexpr int64_t kSum = 0;
constexpr int64_t kMean = 1;

// In each column, the first greatest element of each bag, or 0 for an empty bag. As in ATen, a NaN counts only if
// it comes first.
Tensor greatest_by_bag(const Tensor& rows, const Tensor& bag, const c10::SymInt& bags) {
  const Tensor by_element = bag.unsqueeze(1).expand_as(rows);
  const Tensor zero_row = rows.new_zeros_symint({1, rows.sym_size(1)});
  const Tensor place = at::arange(rows.sym_size(0), bag.options()).unsqueeze(1).expand_as(rows);
  const Tensor nowhere = bag.new_full_symint({bags, rows.sym_size(1)}, rows.sym_size(0));
  const auto first = [&](const Tensor& places) { return nowhere.scatter_reduce(0, by_element, places, "amin"); };

  const Tensor is_later = place.ne(first(place).gather(0, by_element));
  const Tensor keys = rows.detach().masked_fill(rows.isnan().logical_and(is_later), -INFINITY);
  const Tensor best = keys.new_zeros_symint(nowhere.sym_sizes()).scatter_reduce(0, by_element, keys, "amax", false);
  const Tensor hit = keys.eq(best.gather(0, by_element)).logical_or(keys.isnan());
  return at::cat({rows, zero_row}).gather(0, first(place.masked_fill(hit.logical_not(), rows.sym_size(0))));
}

Results embedding_bag(const Tensor& weight, const Tensor& ids, const Tensor& offsets, bool scale_grad_by_freq,
                      int64_t mode, bool sparse, const std::optional<Tensor>& factors, bool has_last_offset,
                      std::optional<int64_t> padding) {
  const bool is_weighted = factors && factors->defined();
  TORCH_CHECK(weight.dim() == 2 && ids.dim() == 1 && offsets.dim() == 1,
              "embedding_bag takes a 2-D weight, and 1-D indices and offsets.");
  TORCH_CHECK(!is_weighted || (mode == kSum && factors->dtype() == weight.dtype() && factors->dim() == 1),
              "embedding_bag: per_sample_weights must be 1-D and of the weight's dtype, and need mode='sum'.");
  const c10::SymInt bags = offsets.sym_size(0) - (has_last_offset ? 1 : 0);
  TORCH_CHECK(bags >= 0, "include_last_offset: number of offset should be at least 1");
  if (offsets.sym_size(0) > 0) {
    at::_assert_async(offsets[0].eq(0), "offsets[0] has to be 0");
    at::_assert_async(offsets[-1].le(ids.sym_size(0)), "offsets[-1] can not be greater than input's length");
  }

  // What counts in no bag goes into one more.
  Tensor bag =
      at::bucketize(at::arange(ids.sym_size(0), offsets.options()), offsets, false, true).sub(1).clamp_min(0);
  if (padding) {
    TORCH_CHECK(-weight.size(0) <= *padding && *padding < weight.size(0),
                "padding_idx must be within the number of embeddings");
    padding = *padding < 0 ? *padding + weight.size(0) : *padding;
    bag = bag.masked_fill(ids.eq(*padding), bags);
  }
  const Tensor counts = bag.new_zeros_symint({bags + 1}).index_add(0, bag, bag.new_ones_symint(bag.sym_sizes()));

  const c10::ScalarType wide = to_torch(accumulation_type(from_torch(weight.scalar_type())));
  Tensor rows = at::embedding(weight, ids, padding.value_or(-1), scale_grad_by_freq, sparse);
  Tensor result;
  if (mode == kSum || mode == kMean) {
    rows = is_weighted ? rows.to(wide).mul(factors->unsqueeze(1)) : rows.to(wide);
    result = rows.new_zeros_symint({bags + 1, rows.sym_size(1)}).index_add(0, bag, rows);
    if (mode == kMean) result = result.div(counts.clamp_min(1).unsqueeze(1));
  } else {
    result = greatest_by_bag(rows, bag, bags + 1);
  }
  return {result.slice_symint(0, 0, bags).to(weight.dtype(), false, /*copy=*/true), bag,
          counts.slice_symint(0, 0, bags), bag.new_empty({0})};
}

Results without_padding(const Tensor& weight, const Tensor& ids, const Tensor& offsets, bool scale_grad_by_freq,
                        int64_t mode, bool sparse, const std::optional<Tensor>& factors, bool has_last_offset) {
  return embedding_bag(weight, ids, offsets, scale_grad_by_freq, mode, sparse, factors, has_last_offset,
                       std::nullopt);
}

}  // namespace

void add_embedding_bag_ops(OpRegistry& registry) {
  registry.add("embedding_bag", without_padding);
  registry.add("embedding_bag.padding_idx", embedding_bag);
}

}  // namespace plait
