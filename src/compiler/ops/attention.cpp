// Attention on [batch, heads, sequence, width]. A bias that needs a gradient goes through PyTorch's plain formula
// instead, whose ops have rules of their own.
#include "compiler/ops/families.h"
#include "ir/ops.h"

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
  // Other keys than the queries' own, as in cross-attention, are gathered. So are those that a ring cannot take.
  if (query[2].size == key[2].size && !op.has("dropout") && key[3].size == op.tensor("value")[3].size) {
    rule.tie(sites(2, true), Split::by_lowering);
  } else {
    rule.tie(sites(2, false), op.flag("is_causal") ? Split::by_offset : Split::free);
  }
  rule.lower = ring_attention;
  return rule;
}

double flops(const Op& op) {
  const bool halved = op.flag("is_causal") && (op.flag("striped") || !op.tensor("block"));
  // Backward computes the scores again, and then four matmuls.
  const double matmuls = op.tensor("grad_out") ? 5 : 2;
  return (halved ? 1 : 2) * matmuls * op.shard_elements(op.tensor("query")) *
         static_cast<double>(op.shard(op.tensor(op.tensor("block") ? "block" : "key"))[2]);
}

}  // namespace

void add_attention(OpTable& table) {
  table.add({ops::kAttention, ops::kAttentionBackward}, attention);
  table.set({ops::kAttentionBackward}, &OpInfo::widens_itself, true);
  table.set({ops::kAttention, ops::kAttentionBackward, ops::kRingAttention, ops::kRingAttentionBackward},
            &OpInfo::flops, flops);
}

}  // namespace plait::rules
