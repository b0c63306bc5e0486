// Ops that read or write by index. Where the indices pick few elements, those move and a split table stays.
#include <algorithm>

#include "base/message.h"
#include "compiler/ops/families.h"
#include "compiler/ops/lookup.h"

namespace plait::rules {
namespace {

Rule checking(const Op& op) {
  Rule rule(op);
  rule.may_fail = !op.node().call->in_bounds;
  return rule;
}

// Each device gives the elements that it has.
Rule reading(Rule rule, const Op& op) {
  const Lookup lookup(op);
  if (!lookup.picks_few() && op.family() != "embedding") return rule;
  for (const Lookup::Index& index : lookup.indices) rule.tie_indexed({lookup.table[index.dim]});
  rule.table = lookup.table.index;
  rule.rows = op.result().index;
  return rule;
}

// Each device writes the elements that it has.
Rule writing(Rule rule, const Op& op) {
  const Lookup lookup(op);
  if (!lookup.picks_few()) return rule;
  for (const Lookup::Index& index : lookup.indices)
    rule.tie_indexed(sites_at({lookup.table, op.result()}, index.dim));
  return rule;
}

std::optional<Rule> embedding(const Op& op) {
  Rule rule = checking(op);
  const Slot indices = op.tensor("indices");
  for (int64_t d = 0; d < indices.rank(); ++d) rule.tie({indices[d], op.result()[d]});
  rule.tie({op.tensor("weight")[1], op.result()[-1]});
  return reading(std::move(rule), op);
}

std::optional<Rule> embedding_backward(const Op& op) {
  Rule rule(op);
  const Slot grad = op.tensor("grad_output");
  const Slot indices = op.tensor("indices");
  if (grad.rank() != indices.rank() + 1) return std::nullopt;
  const Split tokens = op.flag("scale_grad_by_freq") ? Split::never : Split::free;
  for (int64_t d = 0; d < indices.rank(); ++d) rule.tie({indices[d], grad[d]}, tokens);
  rule.tie_indexed({op.result()[0]});
  rule.tie({grad[-1], op.result()[1]});
  rule.table = op.result().index;
  rule.rows = grad.index;
  return rule;
}

bool have_one_rank(const std::vector<Slot>& tensors) {
  return std::ranges::all_of(tensors,
                             [&](const Slot& tensor) { return !tensor || tensor.rank() == tensors[0].rank(); });
}

// For ops with `self`, `dim` and `index`: ties every other dimension over `tensors`, of which `self` is the first.
Rule beside_dim(const Op& op, const std::vector<Slot>& tensors) {
  Rule rule = checking(op);
  const int64_t rank = tensors[0].rank();
  if (!have_one_rank(tensors)) return rule;
  for (const int64_t d : other_dims(op.dims("dim", rank), rank)) rule.tie(sites_at(tensors, d));
  return rule;
}

std::optional<Rule> index_select(const Op& op) {
  Rule rule = beside_dim(op, {op.tensor("self"), op.result()});
  const Site picked = op.result()[op.integer("dim")];
  if (picked.exists() && op.tensor("index").rank() == 1) rule.tie({op.tensor("index")[0], picked});
  return reading(std::move(rule), op);
}

std::optional<Rule> index_update(const Op& op) {
  const std::vector tensors{op.tensor("self"), op.tensor("source"), op.result()};
  // ATen's kernel fails on a 16-bit product of slices of one element, which shards may be.
  const bool multiplies =
      op.attribute("reduce") == Attribute(std::string("prod")) && element_bytes(tensors[0].type.dtype) == 2;
  return have_one_rank(tensors) && !multiplies ? writing(beside_dim(op, tensors), op) : checking(op);
}

std::optional<Rule> gather(const Op& op) {
  Rule rule = beside_dim(op, op.operands_and_results());
  rule.tie(sites_at({op.tensor("index"), op.result()}, op.integer("dim")));
  return have_one_rank(op.operands()) ? reading(std::move(rule), op) : rule;
}

std::optional<Rule> scatter(const Op& op) {
  const Rule rule = beside_dim(op, op.operands_and_results());
  const bool has_out = std::holds_alternative<Fresh>(op.attribute("out"));  // its kernel could not flatten that
  return have_one_rank(op.operands()) && !has_out ? writing(rule, op) : rule;
}

std::optional<Rule> index(const Op& op) {
  const Lookup lookup(op);
  if (lookup.has_mask) return std::nullopt;
  Rule rule = checking(op);
  for (int64_t i = 0; i < std::ssize(lookup.kept); ++i)
    rule.tie({lookup.table[lookup.kept[i]], op.result()[lookup.place_of_kept(i)]});
  const int64_t rank = std::ssize(lookup.shape);
  for (int64_t d = 0; d < rank; ++d) {
    std::vector sites{op.result()[lookup.start + d]};
    for (const Lookup::Index& each : lookup.indices) sites.push_back(each.slot[d - rank]);
    rule.tie_broadcast(sites);
  }
  return reading(std::move(rule), op);
}

std::optional<Rule> index_put(const Op& op) {
  const Lookup lookup(op);
  if (lookup.has_mask) return std::nullopt;
  Rule rule = checking(op);
  for (int64_t i = 0; i < std::ssize(lookup.kept); ++i) {
    const int64_t d = lookup.kept[i];
    rule.tie_broadcast({lookup.table[d], op.result()[d], op.tensor("values")[lookup.place_of_kept(i)]});
  }
  return writing(std::move(rule), op);
}

std::optional<Rule> bucketize(const Op& op) {
  Rule rule(op);
  for (int64_t d = 0; d < op.result().rank(); ++d) rule.tie({op.tensor("self")[d], op.result()[d]});
  return rule;
}

// One sorted sequence serves all the values, or each row of values has its own.
std::optional<Rule> searchsorted(const Op& op) {
  Rule rule(op);
  rule.may_fail = static_cast<bool>(op.tensor("sorter"));
  const Slot sorted = op.tensor("sorted_sequence");
  for (int64_t d = 0; d < op.result().rank(); ++d) {
    std::vector<Site> sites{op.tensor("self")[d], op.result()[d]};
    if (d < sorted.rank() - 1) sites = sites + std::vector<Site>{sorted[d], op.tensor("sorter")[d]};
    rule.tie(sites);
  }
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
  table.add({"searchsorted"}, searchsorted);
  table.set({"index_add", "index_fill", "scatter", "index_put", "_index_put_impl"}, &OpInfo::lifted,
            {"alpha", "value", "values"});
  table.set({"embedding", "index_select", "gather", "index"}, &OpInfo::is_lookup, true);
  table.set({"index_add", "index_copy", "index_fill", "index_reduce", "scatter", "scatter_add", "scatter_reduce",
             "index_put", "_index_put_impl"},
            &OpInfo::writes_few, [](const Op& op) { return Lookup(op).picks_few(); });

  table.set({"embedding", "embedding_dense_backward", "embedding_renorm"}, &OpInfo::index_bounds, bounds_of_ids);
  table.set({"index", "index_put", "_index_put_impl"}, &OpInfo::index_bounds, bounds_of_advanced_index);
  table.set({"index_select", "index_add", "index_copy", "index_fill", "index_reduce", "gather", "scatter",
             "scatter_add", "scatter_reduce"},
            &OpInfo::index_bounds, bounds_along_dim);
  table.set({"take", "put"}, &OpInfo::index_bounds, bounds_over_all);
}

}  // namespace plait::rules
