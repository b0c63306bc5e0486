// Fused attention on [batch, heads, sequence, width]. Dropout and a mask that needs a gradient go through
// PyTorch's plain formula instead, whose ops have rules of their own.
#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

std::optional<Rule> attention(const Op& op) {
  const bool is_backward = static_cast<bool>(op.tensor("grad_out"));
  const Slot query = op.tensor("query");
  const Slot key = op.tensor("key");
  std::vector<Slot> by_query{query, op.tensor("grad_out"), op.tensor("out"), op.tensor("logsumexp"), op.result(0)};
  std::vector<Slot> by_key{key, op.tensor("value")};
  if (is_backward) {
    by_key.insert(by_key.end(), {op.result(1), op.result(2)});
  } else {
    by_query.push_back(op.result(1));
  }

  Rule rule(op);
  if (product(query.type.shape) == 0 || product(key.type.shape) == 0) return rule;
  const auto sites = [&](int64_t dim, bool with_keys) {
    std::vector<Site> tied = sites_at(by_query, dim);
    for (const Site& site : with_keys ? sites_at(by_key, dim) : std::vector<Site>{}) tied.push_back(site);
    const Site mask = op.tensor("attn_mask")[dim - 4];
    if (mask.size == query[dim].size) tied.push_back(mask);
    return tied;
  };
  rule.tie(sites(0, true));
  // The query heads that share a key head are a factor of their own.
  rule.tie_part(sites(1, true), key[1].size);
  if (query[1].size > key[1].size) rule.tie_part(sites(1, false), query[1].size / key[1].size);
  // Other keys than the queries' own, as in cross-attention, are gathered.
  if (query[2].size == key[2].size) {
    rule.tie(sites(2, true), Split::by_lowering);
  } else if (!op.flag("is_causal")) {
    rule.tie(sites(2, false));
  }
  rule.lower = ring_attention;
  return rule;
}

}  // namespace

void add_attention(RuleBook& book) {
  book.add({"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"},
           attention);
}

}  // namespace plait::rules
