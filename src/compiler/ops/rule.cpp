#include "compiler/ops/rule.h"

#include <algorithm>

#include "base/message.h"
#include "compiler/ops/families.h"

namespace plait {

Rule::Rule(const Op& op) {
  const auto slots = static_cast<int>(op.node().operands.size() + op.node().results.size());
  for (int slot = 0; slot < slots; ++slot) dims.emplace_back(op.slot(slot).rank());
}

void Rule::tie(const std::vector<Site>& sites, Split split) {
  const auto first = std::ranges::find_if(sites, &Site::exists);
  if (first == sites.end() || first->size == 0 || split == Split::never) return;
  const auto agrees = [&](const Site& site) { return !site.exists() || site.size == first->size; };
  if (std::ranges::all_of(sites, agrees)) tie_part(sites, first->size, split);
}

void Rule::tie_broadcast(std::vector<Site> sites, Split split) {
  if (std::ranges::any_of(sites, [](const Site& site) { return site.exists() && site.size != 1; })) {
    std::erase_if(sites, [](const Site& site) { return site.size == 1; });
  }
  tie(sites, split);
}

int Rule::tie_part(const std::vector<Site>& sites, int64_t size, Split split) {
  const auto factor = static_cast<int>(factors.size());
  factors.push_back({size, size == 0 ? Split::never : split});
  for (const Site& site : sites) {
    if (site.exists()) dims[site.slot][site.dim].push_back(factor);
  }
  return factor;
}

void Rule::localize(const std::string& name, const std::vector<Site>& sites) {
  SizeArgument& argument = size_arguments.emplace_back(SizeArgument{name, {}, {}});
  for (const Site& site : sites) {
    argument.dims.push_back(dims[site.slot][site.dim]);
    argument.sizes.push_back(site.size);
  }
}

void Rule::localize(const std::string& name, const Slot& tensor) {
  size_arguments.push_back({name, dims[tensor.index], tensor.type.shape});
}

std::vector<Tiling> Rule::factor_tilings(const DimFactors& dim, const Tiling& tiling) const {
  if (dim.size() == 1) return {tiling};
  Shape sizes;
  for (const int factor : dim) sizes.push_back(factors[factor].size);
  return split_dim(tiling, sizes);
}

Sharding Rule::sharding_of(const std::vector<DimFactors>& tensor, const std::vector<Tiling>& tilings) const {
  Sharding sharding = Sharding::replicated(tensor.size());
  for (size_t d = 0; d < tensor.size(); ++d) {
    if (tensor[d].size() == 1) {
      sharding.dims[d] = tilings[tensor[d][0]];
    } else if (std::ranges::any_of(tensor[d], [&](int factor) { return !tilings[factor].empty(); })) {
      std::vector<Tiling> parts;
      Shape sizes;
      for (const int factor : tensor[d]) {
        parts.push_back(tilings[factor]);
        sizes.push_back(factors[factor].size);
      }
      sharding.dims[d] = merge_dims(parts, sizes);
    }
  }
  return sharding;
}

bool Rule::has_factor(int slot, int factor) const {
  return std::ranges::any_of(dims[slot],
                             [&](const DimFactors& dim) { return std::ranges::count(dim, factor) > 0; });
}

std::vector<Site> sites_at(const std::vector<Slot>& tensors, int64_t dim) {
  std::vector<Site> sites;
  for (const Slot& tensor : tensors) sites.push_back(tensor[dim]);
  return sites;
}

std::vector<Site> operator+(std::vector<Site> sites, const std::vector<Site>& more) {
  sites.insert(sites.end(), more.begin(), more.end());
  return sites;
}

void RuleBook::add(const Names& families, const RuleMaker& maker, const Decomposition& decomposition) {
  for (const std::string& family : families) {
    const bool added = entries_.try_emplace(family, maker, decomposition).second;
    PLAIT_ASSERT(added, family, " has two rules");
  }
}

void RuleBook::lift(const Names& families, const Names& arguments) {
  for (const std::string& family : families) {
    for (const std::string& argument : arguments) lifted_.insert(concat(family, " ", argument));
  }
}

std::optional<Rule> RuleBook::rule_for(const Op& op) const {
  const auto entry = entries_.find(std::string(op.family()));
  if (entry == entries_.end()) return op.node().call->pointwise ? rules::pointwise(op) : std::nullopt;
  std::optional<Rule> rule = entry->second.maker(op);
  // What a tensor held before it was updated in place would count once a device in a partial reduction.
  for (int slot = 0; rule && slot < std::ssize(op.node().operands); ++slot) {
    if (!op.node().call->writes(slot)) continue;
    for (int factor = 0; factor < std::ssize(rule->factors); ++factor) {
      Split& split = rule->factors[factor].split;
      if (split != Split::by_decomposing && !rule->has_factor(slot, factor)) split = Split::never;
    }
  }
  return rule;
}

const Decomposition& RuleBook::decomposition_for(const Op& op) const {
  return entries_.at(std::string(op.family())).decomposition;
}

bool RuleBook::lifts(std::string_view family, const std::string& argument, bool pointwise) const {
  return pointwise ? argument != "exponent" : lifted_.contains(concat(family, " ", argument));
}

const RuleBook& rule_book() {
  static const RuleBook book = [] {
    RuleBook all;
    for (const auto add : {rules::add_pointwise, rules::add_views, rules::add_reductions, rules::add_matmul,
                           rules::add_rows, rules::add_indexing, rules::add_losses, rules::add_softmax,
                           rules::add_norms, rules::add_convolution, rules::add_attention}) {
      add(all);
    }
    return all;
  }();
  return book;
}

}  // namespace plait
