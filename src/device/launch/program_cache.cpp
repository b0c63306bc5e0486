#include "device/launch/program_cache.h"

#include <algorithm>

#include "base/hash.h"
#include "base/message.h"
#include "compiler/compile.h"

namespace plait {
namespace {

// An eighth of the cache, so that the few programs of one loop all fit, however large they are.
constexpr size_t kMaxProgramCost = 75'000;
constexpr int64_t kIdleSteps = 128;
constexpr int kVersionsBeforeWarning = 12;
constexpr size_t kMaxWatchedSteps = 32;

std::string describe(const Graph& graph, const Node& node) {
  const auto type = [&](ValueId id) { return to_string(graph.type(id)); };
  return concat(to_string(graph, node), node.operands.empty() ? "" : " on ", join(node.operands, ", ", type));
}

std::string first_difference(const Graph& before, const Graph& now) {
  const auto same = [](const Node& a, const Node& b) { return a.call == b.call && a.operands == b.operands; };
  const auto [was, is] = std::ranges::mismatch(before.nodes, now.nodes, same);
  if (was != before.nodes.end() && is != now.nodes.end()) {
    return concat("What changes first is at ", to_string(is->location), ":\n  was ", describe(before, *was),
                  "\n  now ", describe(now, *is), "\nPadding inputs to a few fixed shapes usually helps.");
  }
  const std::string where = to_string(now.nodes.back().location);
  if (before.nodes.size() == now.nodes.size()) {
    return concat("The ops up to ", where, " are the same, but the shardings of their inputs, or the results that ",
                  "are kept, change.");
  }
  return concat("The number of ops up to ", where, " went from ", before.nodes.size(), " to ", now.nodes.size(),
                ".");
}

}  // namespace

Program ProgramCache::get(const Flush& flush, bool by_all, const MemoryLimits& limits) {
  // One process alone must not be given a program that was split for all. What is donated decides what fits.
  Key extended;
  if (automatic_) {
    (extended = flush.key()).push_back(by_all ? -2 : -1);
    append_list(extended, flush.donated());
  }
  const Key& key = automatic_ ? extended : flush.key();
  // The idle tensors count in steps, so that a few more or fewer compile nothing.
  const int64_t step = std::max<int64_t>(limits.device / kIdleSteps, 1);
  const int64_t idle = (limits.idle / step + 1) * step;
  if (const auto* known = programs_.find(key)) {
    Compiled& free = **known;
    if (free.donated != flush.donated()) {
      free.donated = flush.donated();
      free.bytes = bytes_needed(free.program.executable->program, free.order, free.donated, topology_.target());
    }
    if (free.bytes <= limits.device - idle) return free.program;
  }
  const int64_t host = limits.host / step * step;
  Key capped = key;
  append_list(capped, flush.donated());
  capped.insert(capped.end(), {limits.device, idle, host, -3});
  if (const auto* known = programs_.find(capped)) return (*known)->program;

  Graph recorded = flush.graph();
  if (!warned_ && !recorded.nodes.empty()) watch_for_recompiling(recorded);
  auto [graph, witnesses] = prepare(std::move(recorded), flush, by_all);
  MemoryPlan plan =
      lower(distribute(std::move(graph)), topology_.target(), {limits.device, host, idle}, flush.donated());
  const auto compiled = std::make_shared<Compiled>();
  if (!plan.is_capped) *compiled = {{}, plan.schedule.order, flush.donated(), plan.bytes};
  compiled->program = {std::make_shared<const Executable>(std::move(plan.schedule), topology_, backend_),
                       std::make_shared<std::vector<Witness>>(std::move(witnesses)), plan.offloads_idle,
                       std::move(plan.refusal), plan.refused_from};
  ++compiles;
  const size_t cost = (compiled->program.executable->nodes.size() + 4) * (topology_.local_count + 1);
  return programs_.insert(plan.is_capped ? capped : key, compiled, std::min(cost, kMaxProgramCost))->program;
}

Graph ProgramCache::graph_of(const Flush& flush, bool by_all) const {
  return prepare(flush.graph(), flush, by_all).graph;
}

Separated ProgramCache::prepare(Graph graph, const Flush& flush, bool by_all) const {
  graph.rounds_partials = rounds_partials_;
  if (separates_) return plait::separate_processes(std::move(graph), topology_.process_axes());
  if (!automatic_ || !by_all) return {std::move(graph)};
  return {plait::choose_shardings(graph, flush.donated(), *automatic_)};
}

void ProgramCache::choose_shardings(AutoSharding options) {
  automatic_ = std::move(options);
  programs_ = decltype(programs_)(kCapacity);
}

void ProgramCache::round_partials(bool rounds) {
  if (std::exchange(rounds_partials_, rounds) != rounds) programs_ = decltype(programs_)(kCapacity);
}

void ProgramCache::separate_processes() {
  if (!std::exchange(separates_, true)) programs_ = decltype(programs_)(kCapacity);
}

uint64_t ProgramCache::settings() const {
  Key key{rounds_partials_ ? 1 : 0, separates_ ? 1 : 0};
  if (!automatic_) return hash_of(key);
  key.insert(key.end(), {automatic_->cluster.memory_bytes, automatic_->cluster.devices_per_host});
  for (const Axes& axis : automatic_->axes) append_key(key, axis);
  return hash_of(key);
}

void ProgramCache::watch_for_recompiling(const Graph& graph) {
  if (steps_.size() > kMaxWatchedSteps) steps_.clear();
  unsigned phases = 0;
  for (const Node& node : graph.nodes) phases |= 1U << static_cast<unsigned>(node.scope.phase);
  const Node& first = graph.nodes.front();
  const Node& last = graph.nodes.back();
  const DType dtype = last.results.empty() ? DType::absent : graph.type(last.results[0]).dtype;
  Versions& step = steps_[{first.location, first.call->op, last.location, last.call->op, dtype, phases}];
  if (++step.count == kVersionsBeforeWarning - 1) step.last = graph;
  if (step.count < kVersionsBeforeWarning) return;
  TORCH_WARN("plait has compiled one step ", step.count, " times, which is slow. ",
             first_difference(step.last, graph));
  warned_ = true;
  steps_.clear();
}

}  // namespace plait
