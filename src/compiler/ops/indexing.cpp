// Ops that read or write by index. The indexed dimension stays whole, except for an embedding's vocabulary.
#include <algorithm>

#include "base/message.h"
#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

Rule checking(const Op& op) {
  Rule rule(op);
  rule.may_fail = true;
  return rule;
}

std::optional<Rule> embedding(const Op& op) {
  Rule rule = checking(op);
  const Slot weight = op.tensor("weight");
  const Slot indices = op.tensor("indices");
  for (int64_t d = 0; d < indices.rank(); ++d) rule.tie({indices[d], op.result()[d]});
  rule.tie({weight[0]}, Split::by_offset);
  rule.tie({weight[1], op.result()[-1]});
  return rule;
}

std::optional<Rule> embedding_backward(const Op& op) {
  Rule rule(op);
  const Slot grad = op.tensor("grad_output");
  const Slot indices = op.tensor("indices");
  if (grad.rank() != indices.rank() + 1) return std::nullopt;
  const Split tokens = op.flag("scale_grad_by_freq") ? Split::never : Split::free;
  for (int64_t d = 0; d < indices.rank(); ++d) rule.tie({indices[d], grad[d]}, tokens);
  rule.tie({op.result()[0]}, Split::by_offset);
  rule.tie({grad[-1], op.result()[1]});
  return rule;
}

// For ops with `self`, `dim` and `index`: ties every other dimension over `tensors`.
Rule beside_dim(const Op& op, const std::vector<Slot>& tensors) {
  Rule rule = checking(op);
  const int64_t rank = op.tensor("self").rank();
  if (std::ranges::any_of(tensors, [&](const Slot& tensor) { return tensor && tensor.rank() != rank; }))
    return rule;
  for (const int64_t d : other_dims(op.dims("dim", rank), rank)) rule.tie(sites_at(tensors, d));
  return rule;
}

std::optional<Rule> index_select(const Op& op) {
  Rule rule = beside_dim(op, {op.tensor("self"), op.result()});
  const Site picked = op.result()[op.integer("dim")];
  if (picked.exists() && op.tensor("index").rank() == 1) rule.tie({op.tensor("index")[0], picked});
  return rule;
}

std::optional<Rule> index_update(const Op& op) {
  return beside_dim(op, {op.tensor("self"), op.tensor("source"), op.result()});
}

std::optional<Rule> gather(const Op& op) {
  Rule rule = beside_dim(op, op.operands_and_results());
  rule.tie(sites_at({op.tensor("index"), op.result()}, op.integer("dim")));
  return rule;
}

std::optional<Rule> scatter(const Op& op) { return beside_dim(op, op.operands_and_results()); }

// Where the dimensions of self[indices] come from.
struct AdvancedIndex {
  std::vector<Slot> indices;
  // The rank that the indices broadcast to, and where those dimensions start.
  int64_t rank = 0;
  int64_t start = 0;
  // The dimensions of `self` that are not indexed.
  Shape kept;
  bool has_mask = false;

  explicit AdvancedIndex(const Op& op) {
    const std::vector<Slot> given = op.tensors("indices");
    Shape indexed;
    for (int64_t d = 0; d < std::ssize(given); ++d) {
      if (!given[d]) continue;
      indexed.push_back(d);
      indices.push_back(given[d]);
      rank = std::max(rank, given[d].rank());
      has_mask |= given[d].type.dtype == DType::boolean || given[d].type.dtype == DType::uint8;
    }
    kept = other_dims(indexed, op.tensor("self").rank());
    const bool adjacent = !indexed.empty() && indexed.back() - indexed.front() + 1 == std::ssize(indexed);
    start = adjacent ? indexed.front() : 0;
  }

  // Where the i-th kept dimension lands, counted from the end.
  int64_t place_of_kept(int64_t i) const { return i - std::ssize(kept) - (i < start ? rank : 0); }
};

std::optional<Rule> index(const Op& op) {
  const AdvancedIndex layout(op);
  if (layout.has_mask) return std::nullopt;
  Rule rule = checking(op);
  for (int64_t i = 0; i < std::ssize(layout.kept); ++i) {
    rule.tie({op.tensor("self")[layout.kept[i]], op.result()[layout.place_of_kept(i)]});
  }
  for (int64_t d = 0; d < layout.rank; ++d) {
    std::vector<Site> sites = sites_at(layout.indices, d - layout.rank);
    sites.push_back(op.result()[layout.start + d]);
    rule.tie_broadcast(sites);
  }
  return rule;
}

std::optional<Rule> index_put(const Op& op) {
  const AdvancedIndex layout(op);
  if (layout.has_mask) return std::nullopt;
  Rule rule = checking(op);
  for (int64_t i = 0; i < std::ssize(layout.kept); ++i) {
    const int64_t d = layout.kept[i];
    rule.tie_broadcast({op.tensor("self")[d], op.result()[d], op.tensor("values")[layout.place_of_kept(i)]});
  }
  return rule;
}

std::optional<Rule> bucketize(const Op& op) {
  Rule rule(op);
  for (int64_t d = 0; d < op.result().rank(); ++d) rule.tie({op.tensor("self")[d], op.result()[d]});
  return rule;
}

constexpr const char* kOutOfRange = "index out of range in self";

std::string out_of_bounds(int64_t dim, int64_t size) {
  return concat("index {} is out of bounds for dimension ", dim, " with size ", size);
}

std::vector<IndexBounds> bounds_of_ids(const Op& op) {
  const Slot table = op.family() == "embedding_dense_backward" ? op.result()
                     : op.tensor("weight")                     ? op.tensor("weight")
                                                               : op.tensor("self");
  const int64_t rows = table[0].size;
  return {{op.tensor("indices").index, op.family() == "embedding_renorm" ? -rows : 0, rows - 1, kOutOfRange}};
}

std::vector<IndexBounds> bounds_of_advanced_index(const Op& op) {
  std::vector<IndexBounds> bounds;
  int64_t dim = 0;
  for (const Slot& index : op.tensors("indices")) {
    const bool is_mask = index.type.dtype == DType::boolean || index.type.dtype == DType::uint8;
    const int64_t size = op.tensor("self")[dim].size;
    if (index && !is_mask) bounds.push_back({index.index, -size, size - 1, out_of_bounds(dim, size)});
    dim += is_mask ? index.rank() : 1;
  }
  return bounds;
}

std::vector<IndexBounds> bounds_along_dim(const Op& op) {
  const Slot self = op.tensor("self");
  const int64_t dim = self.rank() > 0 ? op.dims("dim", self.rank())[0] : 0;
  const int64_t size = self.rank() > 0 ? self[dim].size : 1;
  const bool selects = op.family() == "index_select";
  return {{op.tensor("index").index, op.family() == "index_fill" ? -size : 0, size - 1,
           selects && dim == 0 ? kOutOfRange : out_of_bounds(dim, size), op.family().starts_with("index")}};
}

std::vector<IndexBounds> bounds_over_all(const Op& op) {
  const int64_t size = product(op.tensor("self").type.shape);
  return {{op.tensor("index").index, -size, size - 1,
           concat("out of range: tried to access index {} on a tensor of ", size, " elements.")}};
}

}  // namespace

void add_indexing(OpTable& table) {
  table.add({"embedding"}, embedding);
  table.add({"embedding_dense_backward"}, embedding_backward);
  table.add({"index_select"}, index_select);
  table.add({"index_add", "index_copy", "index_fill", "index_reduce"}, index_update);
  table.add({"gather"}, gather);
  table.add({"scatter", "scatter_add", "scatter_reduce"}, scatter);
  table.add({"index"}, index);
  table.add({"index_put", "_index_put_impl"}, index_put);
  table.add({"bucketize"}, bucketize);
  table.set({"index_add", "index_fill", "scatter", "index_put", "_index_put_impl"}, &OpInfo::lifted,
            {"alpha", "value", "values"});
  table.set({"embedding", "index_select", "gather", "index"}, &OpInfo::is_lookup, true);

  table.set({"embedding", "embedding_dense_backward", "embedding_renorm"}, &OpInfo::index_bounds, bounds_of_ids);
  table.set({"index", "index_put", "_index_put_impl"}, &OpInfo::index_bounds, bounds_of_advanced_index);
  table.set({"index_select", "index_add", "index_copy", "index_fill", "index_reduce", "gather", "scatter",
             "scatter_add", "scatter_reduce"},
            &OpInfo::index_bounds, bounds_along_dim);
  table.set({"take", "put"}, &OpInfo::index_bounds, bounds_over_all);
}

}  // namespace plait::rules
