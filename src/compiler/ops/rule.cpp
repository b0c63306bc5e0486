#include "compiler/ops/rule.h"

#include <algorithm>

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

void Rule::tie_indexed(const std::vector<Site>& sites) {
  const size_t before = factors.size();
  tie(sites, Split::by_offset);
  if (factors.size() > before) factors.back().is_indexed = true;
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

}  // namespace plait
