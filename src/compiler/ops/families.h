// The files of this folder, one an op family, and the patterns that several of them share.
#pragma once

#include "compiler/ops/builder.h"
#include "compiler/ops/rule.h"

namespace plait::rules {

void add_attention(RuleBook& book);
void add_convolution(RuleBook& book);
void add_indexing(RuleBook& book);
void add_losses(RuleBook& book);
void add_norms(RuleBook& book);
void add_pointwise(RuleBook& book);
void add_matmul(RuleBook& book);
void add_reductions(RuleBook& book);
void add_rows(RuleBook& book);
void add_softmax(RuleBook& book);
void add_views(RuleBook& book);

void ring_attention(Graph& program, const Node& node);

// Ties dimensions from the end, as broadcasting does.
Rule broadcasting(const Op& op, Split split = Split::free);
// The same, provided that all the results have the broadcast shape.
std::optional<Rule> pointwise(const Op& op);
// Ties each dimension over the tensors of full rank, treating those in `dims` as `split` says.
Rule along(const Op& op, const Shape& dims, Split split = Split::never);

// The dimensions below `rank` that are not in `dims`.
Shape other_dims(const Shape& dims, int64_t rank);

}  // namespace plait::rules
