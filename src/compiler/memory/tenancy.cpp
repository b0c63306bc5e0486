#include "compiler/memory/tenancy.h"

#include <algorithm>

#include "compiler/analysis/cost.h"
#include "compiler/lower/schedule.h"
#include "ir/ops.h"

namespace plait {
namespace {

constexpr size_t kMostSources = 160;
// A source is kept rather than made again if it is this many times smaller, or has been let go and is far smaller.
constexpr int64_t kKeptRatio = 4;
constexpr int64_t kRevivedRatio = 32;
// A source that will be made again anyway is only made sooner.
constexpr double kSharedCost = 0.25;

bool can_repeat(const Graph& program, const Node& node) {
  if (node.updates_parameter || node.is(ops::kCheck) || is_common_collective(program, node)) return false;
  return collective_of(node) == nullptr ||
         stage_of(program, node) == program.values[node.operands[0]].sharding.stage;
}

}  // namespace

Tenancy::Tenancy(const Graph& of, const std::vector<bool>& donated, const Cluster& cluster)
    : program(of), footprint(of, *cluster.platform), tenants(of.values.size()), seen_(of.values.size()) {
  const auto count = static_cast<int>(program.nodes.size());
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    for (const ValueId id : node.results) {
      tenants[id].maker = n;
      if (owner(id) == id) tenants[id].bytes = footprint.bytes[id];
    }
    const double seconds = is_view(n)            ? 0
                           : footprint.copies[n] ? kernel_seconds(program, node, cluster)
                                                 : seconds_of(program, node, cluster);
    before.push_back(before.back() + seconds);
    can_repeat_.push_back(can_repeat(program, node));
  }
  const auto add_use = [&](ValueId id, int n) {
    std::vector<int>& uses = tenants[owner(id)].uses;
    if (uses.empty() || uses.back() != n) uses.push_back(n);
  };
  for (const ValueId id : program.outputs) add_use(id, count);
  for (int n = count; n-- > 0;) {
    if (is_view(n)) continue;
    for (const ValueId id : program.nodes[n].operands) add_use(id, n);
  }
  const int commit = last_commit_point(program);
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    Tenant& input = tenants[program.inputs[i]];
    input.bytes = footprint.bytes[program.inputs[i]];
    input.held_until = donated[i] ? commit : count + 1;
  }
}

bool Tenancy::is_view(int n) const {
  const std::vector<ValueId>& results = program.nodes[n].results;
  return !results.empty() && owner(results[0]) != results[0];
}

double Tenancy::own_seconds(ValueId id) const {
  const int n = tenants[id].maker;
  return !tenants[id].has_been_read && program.nodes[n].results.size() == 1 ? 0 : before[n + 1] - before[n];
}

std::optional<Chain> Tenancy::chain(ValueId id, int use) {
  const Tenant& tenant = tenants[id];
  if (tenant.maker < 0 || !can_repeat_[tenant.maker]) return std::nullopt;
  ++searches_;
  Chain made{own_seconds(id), tenant.bytes};
  if (!add_sources(tenant.maker, use, tenant.bytes, made)) return std::nullopt;
  return made;
}

bool Tenancy::add_sources(int n, int use, int64_t bytes, Chain& chain) {
  for (const ValueId operand : program.nodes[n].operands) {
    const ValueId id = owner(operand);
    if (std::exchange(seen_[id], searches_) == searches_) continue;
    chain.sources.push_back(id);
    const Tenant& source = tenants[id];
    const bool stays = source.last_use() >= use || source.held_until > use;
    if (source.on_host >= 0 || (source.is_resident && stays)) continue;
    const bool is_evicted = !source.is_resident && !source.uses.empty();
    const bool is_small = source.bytes * (source.is_resident ? kKeptRatio : kRevivedRatio) <= bytes;
    // Indices that were worked out again might not be the same, where a kernel's rounding varies.
    const bool repeats = source.maker >= 0 && can_repeat_[source.maker] &&
                         (!is_integral(program.type(id).dtype) || 2 * source.bytes > bytes || is_evicted);
    if (!repeats || (is_small && !is_evicted)) {
      chain.gain -= source.bytes;
      if (!source.is_resident) chain.revived.push_back(id);
    } else {
      chain.seconds += (before[source.maker + 1] - before[source.maker]) * (is_evicted ? kSharedCost : 1);
      if (chain.sources.size() > kMostSources || !add_sources(source.maker, use, bytes, chain)) return false;
    }
    if (4 * chain.gain < bytes) return false;
  }
  return true;
}

}  // namespace plait
