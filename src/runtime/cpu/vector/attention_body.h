// Attention for sequences whose keys fit in the cache. Keys and values are packed once for all the heads that share
// them. Queries go a few rows at a time against all the keys that they see, so a causal mask halves the work.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "runtime/cpu/vector/loops_body.h"
#include "runtime/cpu/vector/matmul_body.h"

namespace plait::CPU_CAPABILITY {

inline constexpr int64_t kQueryRows = 4 * kTileRows;
inline constexpr float kMinusInfinity = -__builtin_inff();

inline Matrix of_head(const HeadGroup::PerHead& heads, int64_t head, int64_t row) {
  Matrix m = rows_of(heads.first, row, kQueryRows);
  m.data += head * heads.step;
  return m;
}

// Rows of scores start in different sets of the cache.
inline int64_t score_step(const HeadGroup& group) { return rounded_up(group.key.rows, 32) + 16; }

// The scores of some queries, before scaling. Each row is filled up to a whole vector, and is minus infinity
// wherever it may not look. `scale` is what is left to apply.
struct Scores {
  Matrix all;
  float scale;

  Scores(const HeadGroup& group, int64_t head, int64_t row, Panels keys, float* room) : scale(group.scale) {
    const Matrix query = of_head(group.query, head, row);
    const int64_t count = group.causal ? least(group.key.rows, row + query.rows) : group.key.rows;
    all = {room, query.rows, rounded_up(count, kPanel), score_step(group), 1};
    multiply_packed(query, keys, all, false);
    all.columns = count;
    const bool masks = group.mask.first.data != nullptr;
    for (int64_t r = 0; r < all.rows; ++r) {
      float* scores = room + r * all.row_step;
      if (masks) add_mask(scores, of_head(group.mask, head, row).data + r * group.mask.first.row_step);
      for (int64_t c = group.causal ? least(count, row + r + 1) : count; c < rounded_up(count, kLanes); ++c)
        scores[c] = kMinusInfinity;
    }
    if (masks) scale = 1;
  }

  void add_mask(float* scores, const float* mask) const {
    for (int64_t c = 0; c < all.columns; c += kLanes) {
      const Vec added = Vec::loadu(mask + c, least(kLanes, all.columns - c));
      at::vec::fmadd(Vec::loadu(scores + c), Vec(scale), added).store(scores + c);
    }
  }
};

inline float sum_of(Vec lanes) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, lanes);
}

// Turns a row of scores into exponentials. Gives the logarithm of their sum, and one over that sum.
inline void exponentiate(float* scores, int64_t count, float scale, float& logsumexp, float& inverse) {
  Vec top(kMinusInfinity);
  for (int64_t c = 0; c < count; c += kLanes) top = at::vec::maximum(top, Vec::loadu(scores + c));
  const float most = at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return at::vec::maximum(a, b); }, top);
  // As in ATen, a row that may look nowhere gives zeros.
  const bool blind = most == kMinusInfinity;
  const Vec shift(blind ? 0 : most);
  Vec sums(0);
  for (int64_t c = 0; c < count; c += kLanes) {
    const Vec power = ((Vec::loadu(scores + c) - shift) * Vec(scale)).exp_u20();
    power.store(scores + c);
    sums = sums + power;
  }
  const float sum = sum_of(sums);
  logsumexp = blind ? 0 : __builtin_fmaf(most, scale, 0) + __builtin_logf(sum);
  inverse = blind ? 0 : 1 / sum + most * 0;  // `exp_u20` drops a NaN, and this brings it back
}

inline void attend(const HeadGroup& group, Scratch scratch) {
  const int64_t count = group.key.rows;
  const int64_t width = group.key.columns;
  float* const room =
      scratch(packed_size(width, count) + packed_size(count, width) + kQueryRows * score_step(group));
  const Panels keys = pack(transposed(group.key), room);
  const Panels values = pack(group.value, room + packed_size(width, count));
  float* const score_room = room + packed_size(width, count) + packed_size(count, width);
  for (int64_t head = 0; head < group.heads; ++head) {
    for (int64_t row = 0; row < group.query.first.rows; row += kQueryRows) {
      const Scores scores(group, head, row, keys, score_room);
      const Matrix logsumexp = of_head(group.logsumexp, head, row);
      float inverses[kQueryRows];
      for (int64_t r = 0; r < scores.all.rows; ++r) {
        exponentiate(score_room + r * scores.all.row_step, scores.all.columns, scores.scale,
                     logsumexp.data[r * logsumexp.row_step], inverses[r]);
      }
      const Matrix result = of_head(group.result, head, row);
      multiply_packed(scores.all, values, result, false);
      const Rows factors[] = {{result.data, result.row_step, false}, {inverses, 1, true}};
      find_loop(ScalarOp::mul, false, DType::float32)(factors[0], factors, result.rows, width);
    }
  }
}

inline float dot(const float* a, const float* b, int64_t count) {
  Vec sums(0);
  for (int64_t c = 0; c < count; c += kLanes)
    sums = at::vec::fmadd(Vec::loadu(a + c, least(kLanes, count - c)), Vec::loadu(b + c, least(kLanes, count - c)),
                          sums);
  return sum_of(sums);
}

// The gradients of key and value are added to.
inline void attend_backward(const HeadGroup& group, const HeadGroupGradients& gradients, Scratch scratch) {
  const int64_t count = group.key.rows;
  const int64_t width = group.key.columns;
  const int64_t score_size = kQueryRows * score_step(group);
  float* next = scratch(2 * packed_size(width, count) + packed_size(count, width) + 2 * score_size +
                        packed_size(kQueryRows, width));
  const auto take = [&](int64_t size) { return (next += size) - size; };
  const Panels keys_across = pack(transposed(group.key), take(packed_size(width, count)));
  const Panels values_across = pack(transposed(group.value), take(packed_size(width, count)));
  const Panels keys = pack(group.key, take(packed_size(count, width)));
  float* const weights = take(score_size);
  float* const changes = take(score_size);
  for (int64_t head = 0; head < group.heads; ++head) {
    for (int64_t row = 0; row < group.query.first.rows; row += kQueryRows) {
      const Scores scores(group, head, row, keys_across, weights);
      const Matrix incoming = of_head(gradients.result, head, row);
      const Matrix result = of_head(group.result, head, row);
      const Matrix logsumexp = of_head(group.logsumexp, head, row);
      const int64_t seen = scores.all.columns;
      Matrix of_scores{changes, incoming.rows, rounded_up(seen, kPanel), scores.all.row_step, 1};
      multiply_packed(incoming, values_across, of_scores, false);
      of_scores.columns = seen;
      for (int64_t r = 0; r < incoming.rows; ++r) {
        const Vec shift(-logsumexp.data[r * logsumexp.row_step]);
        const Vec mean(dot(incoming.data + r * incoming.row_step, result.data + r * result.row_step, width));
        for (int64_t c = r * of_scores.row_step; c < r * of_scores.row_step + seen; c += kLanes) {
          // A score is rounded as its row's greatest was in the logsumexp. Left exact, a huge one would be far from
          // that.
          const Vec weight = (at::vec::fmadd(Vec::loadu(weights + c), Vec(scores.scale), Vec(0)) + shift).exp_u20();
          weight.store(weights + c);
          (weight * (Vec::loadu(changes + c) - mean) * Vec(group.scale)).store(changes + c);
        }
      }
      multiply_packed(of_scores, keys, of_head(gradients.query, head, row), false);
      multiply_packed(transposed(scores.all), pack(incoming, next), rows_of(gradients.value, 0, seen), true);
      multiply_packed(transposed(of_scores), pack(of_head(group.query, head, row), next),
                      rows_of(gradients.key, 0, seen), true);
    }
  }
}

inline constexpr MatrixKernels kMatrixKernels{multiply, attend, attend_backward};

}  // namespace plait::CPU_CAPABILITY
