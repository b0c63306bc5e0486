// The files of this folder, one an op family, and the patterns that several of them share.
#pragma once

#include "compiler/ops/builder.h"
#include "compiler/ops/op_info.h"

namespace plait::rules {

void add_activations(OpTable& table);
void add_arithmetic(OpTable& table);
void add_attention(OpTable& table);
void add_convolution(OpTable& table);
void add_indexing(OpTable& table);
void add_losses(OpTable& table);
void add_norms(OpTable& table);
void add_optimizers(OpTable& table);
void add_pointwise(OpTable& table);
void add_matmul(OpTable& table);
void add_reductions(OpTable& table);
void add_rows(OpTable& table);
void add_softmax(OpTable& table);
void add_views(OpTable& table);

void ring_attention(Graph& program, const Node& node);

// Ties dimensions from the end, as broadcasting does.
Rule broadcasting(const Op& op, Split split = Split::free);
// The same, provided that all the results have the broadcast shape.
std::optional<Rule> pointwise(const Op& op);
// Ties each dimension over the tensors of full rank, treating those in `dims` as `split` says.
Rule along(const Op& op, const Shape& dims, Split split = Split::never);

using PointwiseBody = std::function<Element(BodyWriter&, const Op&)>;
using Condition = std::function<bool(const Op&)>;
// Fuses the uses of a pointwise op that meet the condition; for the second, only those with a floating result.
FusionRule on_any(const PointwiseBody& body, const Condition& condition = nullptr);
FusionRule on_reals(const PointwiseBody& body, const Condition& condition = nullptr);
Element lerp(Element start, Element end, Element weight);

// The dimensions below `rank` that are not in `dims`.
Shape other_dims(const Shape& dims, int64_t rank);

}  // namespace plait::rules
