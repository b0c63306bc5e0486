#include "compiler/memory/plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/analysis/blame.h"
#include "compiler/analysis/estimate.h"
#include "compiler/analysis/footprint.h"
#include "compiler/lower/fusion/batch.h"
#include "compiler/lower/fusion/fuse.h"
#include "compiler/lower/ragged_matmuls.h"
#include "compiler/lower/schedule.h"
#include "compiler/lower/shared_work.h"
#include "compiler/memory/early_updates.h"
#include "compiler/memory/evict.h"
#include "compiler/memory/refusal.h"
#include "compiler/memory/tile.h"

namespace plait {
namespace {

using Totals = Estimate::OfStage;

// `evict` does not see what overlap holds, so its budget is lowered by what the schedule is over, this many times.
constexpr int kRounds = 4;
// A tiling that adds less than this share of the time is taken without a look at recomputation.
constexpr double kCheap = 0.08;
// One that adds more is worth the search for a tiling with many loops.
constexpr double kDear = 0.3;
// The loops of a step that is tiled as a whole, with those for masks and the like.
constexpr int kFewLoops = 4;
// Tiles are written out, so a long program gets fewer.
constexpr int64_t kMostTiles = 256;
constexpr int64_t kMostNodes = 400'000;

// By input: the output that is written in its place, or -1. Fusion hides that.
std::vector<ValueId> successors_of(const Graph& program) {
  std::vector<int> input_of(program.values.size(), -1);
  for (int i = 0; i < std::ssize(program.inputs); ++i) input_of[program.inputs[i]] = i;
  for (const Node& node : program.nodes) {
    if (is_view(node)) input_of[node.results[0]] = input_of[node.operands[0]];
    for (const Argument& argument : node.call->arguments) {
      // An `out=` tensor is new, and takes the place of the first operand.
      const auto* written = std::get_if<Operand>(&argument.value);
      if (argument.written_result >= 0 && !node.operands.empty())
        input_of[node.results[argument.written_result]] =
            input_of[node.operands[written != nullptr ? written->index : 0]];
    }
  }
  std::vector<ValueId> successors(program.inputs.size(), -1);
  for (const ValueId id : program.outputs) {
    const int input = input_of[id];
    if (input >= 0 && id != program.inputs[input] && program.type(id) == program.type(program.inputs[input]))
      successors[input] = id;
  }
  return successors;
}

// The bytes that no plan can go below.
int64_t largest_kernel(const Graph& program, const Platform& platform) {
  const Footprint footprint(program, platform);
  int64_t largest = 0;
  for (size_t n = 0; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    int64_t bytes = footprint.workspace[n] + footprint.allowance[n];
    for (const ValueId id : node.operands) bytes += footprint.bytes[id];
    for (const ValueId id : node.results) bytes += is_view(node) ? 0 : footprint.bytes[id];
    if (node.scope.phase != Phase::update) largest = std::max(largest, bytes);
  }
  return largest;
}

// The origin of a forward node whose results alone pass the cap, if an update was recorded before it.
std::optional<int> origin_after_update(const Graph& program, int n, int64_t cap) {
  if (n < 0 || program.nodes[n].scope.phase != Phase::forward) return std::nullopt;
  const auto is_too_large = [&](ValueId id) { return local_bytes(program.values[id]) > cap; };
  if (std::ranges::none_of(program.nodes[n].results, is_too_large)) return std::nullopt;
  const int origin = program.nodes[n].origin;
  const auto updates_before = [&](const Node& node) { return node.updates_parameter && node.origin < origin; };
  return std::ranges::any_of(program.nodes, updates_before) ? std::optional(origin) : std::nullopt;
}

struct Candidate {
  Schedule schedule;
  std::vector<Saving> savings;
  Totals fullest{};
  double seconds = 0;
};

class Planner {
 public:
  Planner(Graph program, const Target& target)
      : target_(target),
        successors_(successors_of(program)),
        // The sum for a weight's gradient stays shared when its depth is tiled.
        fused_(share_replicated_matmuls(fuse(std::move(program), target.platform()), target.shared_memory,
                                        Matmuls::transposed)) {}

  Candidate without_a_cap() const {
    Candidate plain = scheduled(ordered({fused_}));
    std::optional<Graph> early = update_early(plain.schedule.graph, 2 * target_.platform().batch_bytes);
    if (!early) return plain;
    // The choice must not depend on what is donated this time.
    const std::vector<bool> donated(fused_.inputs.size(), true);
    Candidate other = measured(scheduled({std::move(*early), plain.savings}), donated);
    plain = measured(std::move(plain), donated);
    return 50 * other.fullest.peak_bytes < 49 * plain.fullest.peak_bytes ? std::move(other) : std::move(plain);
  }

  Candidate measured(Candidate candidate, const std::vector<bool>& donated) const {
    const Estimate estimated =
        estimate(candidate.schedule.graph, candidate.schedule.order, donated, target_.cluster);
    candidate.fullest = std::ranges::max(estimated.stages, {}, &Totals::most_bytes);
    candidate.fullest.host_bytes = estimated.most(&Totals::host_bytes);
    candidate.seconds = estimated.seconds;
    return candidate;
  }

  // The fastest that fits, or else the smallest.
  Candidate within(const Candidate& free, Budget budget, const std::vector<bool>& donated) {
    budget_ = budget;
    donated_ = donated;
    best_ = free;
    // Tiles share out all but the inputs, and the weights' gradients and gathered copies.
    int64_t fixed = free.fullest.input_bytes;
    for (const ValueId id : fused_.inputs)
      fixed += fused_.values[id].parameter ? 2 * local_bytes(fused_.values[id]) : 0;
    const int64_t rows = local_batch(fused_);
    const int64_t most_tiles = std::clamp<int64_t>(kMostNodes / (std::ssize(fused_.nodes) + 1), 2, kMostTiles);
    const int64_t wanted = budget.device > fixed ? ceil_div(std::max<int64_t>(free.fullest.most_bytes - fixed, 0),
                                                            budget.device - fixed)
                                                 : rows;
    Shape counts;
    for (int64_t count = 2; count <= std::min(rows, most_tiles); ++count) {
      if (rows % count == 0) counts.push_back(count);
    }
    if (counts.empty() && rows > 1) counts.push_back(std::clamp<int64_t>(wanted, 2, most_tiles));
    while (counts.size() > 1 && counts[0] < wanted) counts.erase(counts.begin());

    std::optional<Candidate> tiled;
    for (const int64_t count : counts) {
      std::optional<Rewritten> written = tile_step(fused_, count, kFewLoops, target_);
      if (!written) break;
      Candidate next = measured(scheduled(ordered(std::move(*written))), donated_);
      if (tiled && 10 * next.fullest.most_bytes > 9 * tiled->fullest.most_bytes && !fits(next)) break;
      if (fits(tiled.emplace(std::move(next)))) break;
    }
    if (tiled && fits(*tiled) && tiled->seconds < (1 + kCheap) * free.seconds) return std::move(*tiled);
    if (tiled && tiled->fullest.most_bytes < free.fullest.most_bytes) consider_evicting(*tiled);
    consider_evicting(free);

    // Tiles of positions, or of what lies between two batch norms, shrink what a single layer needs.
    const auto is_good = [&] { return fits(best_) && best_.seconds < (1 + kDear) * free.seconds; };
    int64_t largest = std::numeric_limits<int64_t>::max();
    for (int64_t count = tiled ? 2 * rows : 2; !is_good() && count <= most_tiles; count *= count < 8 ? 2 : 4) {
      if (count > 8 && fits(best_)) break;
      std::optional<Rewritten> written = tile_step(fused_, count, std::numeric_limits<int>::max(), target_);
      if (!written) break;
      Candidate next = measured(scheduled(ordered(std::move(*written))), donated_);
      // More tiles are no use once the largest kernel is one that they do not split.
      const int64_t kernel = largest_kernel(next.schedule.graph, target_.platform());
      if (kernel < budget.device) consider_evicting(next);
      if (kernel >= std::exchange(largest, kernel) && count > 4) break;
      tiled = std::move(next);
    }
    if (!fits(best_)) consider_more_room(free);
    if (!fits(best_) && tiled) consider_more_room(*tiled);
    return std::move(best_);
  }

  bool fits(const Candidate& candidate) const {
    return candidate.fullest.most_bytes <= budget_.device && candidate.fullest.host_bytes <= budget_.host;
  }

 private:
  // All that comes between a tiling of the whole step and the schedule.
  Rewritten ordered(Rewritten given) const {
    if (std::optional<Rewritten> tiled = tile_losses(given.program, target_)) {
      given.program = std::move(tiled->program);
      given.savings.insert(given.savings.end(), tiled->savings.begin(), tiled->savings.end());
    }
    Graph program = split_ragged_matmuls(std::move(given.program), target_.platform().matmul_unit);
    program = share_replicated_matmuls(std::move(program), target_.shared_memory);
    delay_reductions(program, target_);
    return {std::move(program), std::move(given.savings)};
  }

  Candidate scheduled(Rewritten given, Overlap overlap = Overlap::usual) const {
    return {schedule(std::move(given.program), target_, common_, overlap), std::move(given.savings)};
  }

  void consider(Candidate candidate) {
    const auto rank = [&](const Candidate& each) {
      return std::tuple{!fits(each), each.fullest.host_bytes > budget_.host,
                        fits(each) ? 0 : each.fullest.most_bytes, each.seconds};
    };
    if (rank(candidate) < rank(best_)) best_ = std::move(candidate);
  }

  // What `evict` starts from. A launch that many tensors share would need them all at once.
  Graph taken_apart(const Graph& whole) const {
    Graph program = split_launches(whole, [&](int n) {
      int64_t bytes = 0;
      for (const ValueId id : whole.nodes[n].operands) bytes += local_bytes(whole.values[id]);
      return 64 * bytes > budget_.device;
    });
    if (std::optional<Graph> early = update_early(program, 0)) program = std::move(*early);
    return with_every_line(std::move(program));
  }

  Evicted evicted_from(const Graph& program, const Candidate& start, int64_t room) const {
    Evicted evicted = evict(program, donated_, successors_, {room, budget_.host}, target_.cluster);
    evicted.savings.insert(evicted.savings.begin(), start.savings.begin(), start.savings.end());
    return evicted;
  }

  void consider_evicting(const Candidate& start) {
    consider(start);
    if (fits(start)) return;
    const Graph program = taken_apart(start.schedule.graph);
    int64_t room = budget_.device - budget_.device / 100;
    for (int round = 1; round <= kRounds; ++round) {
      Evicted evicted = evicted_from(program, start, room);
      if (evicted.peak_bytes > 2 * budget_.device) return;
      Candidate next = measured(scheduled(evicted), donated_);
      const int64_t over = next.fullest.most_bytes - budget_.device;
      const bool is_done = fits(next);
      consider(std::move(next));
      if (is_done) return;
      if (evicted.peak_bytes > room || round == kRounds)
        return consider(measured(scheduled(std::move(evicted), Overlap::none), donated_));
      room = evicted.peak_bytes - over * (round + 1) / 2 - budget_.device / 200;
    }
  }

  // With far too little room, `evict` gives up what it then needs all at once. So this looks for the least room
  // that it can keep to, which tells the user what is missing.
  void consider_more_room(const Candidate& start) {
    const Graph program = taken_apart(start.schedule.graph);
    auto least = static_cast<double>(std::max<int64_t>(budget_.device, 1));
    auto most = static_cast<double>(best_.fullest.most_bytes);
    while (most > 1.1 * least) {
      const double room = std::sqrt(least * most);
      Evicted evicted = evicted_from(program, start, static_cast<int64_t>(room));
      const bool keeps_to_it = static_cast<double>(evicted.peak_bytes) <= room;
      (keeps_to_it ? most : least) = room;
      if (evicted.peak_bytes < best_.fullest.most_bytes)
        consider(measured(scheduled(std::move(evicted), Overlap::none), donated_));
    }
  }

  const Target& target_;
  const std::vector<ValueId> successors_;
  const Graph fused_;
  const std::vector<ValueId> common_ = common_collectives(fused_);
  Budget budget_{};
  std::vector<bool> donated_;
  Candidate best_;
};

}  // namespace

MemoryPlan plan_memory(const Graph& program, const Target& target) {
  Candidate free = Planner(program, target).without_a_cap();
  return {std::move(free.schedule), std::move(free.savings)};
}

MemoryPlan plan_memory(const Graph& program, const Target& target, const MemoryLimits& limits,
                       const std::vector<bool>& donated) {
  Planner planner(program, target);
  Candidate free = planner.measured(planner.without_a_cap(), donated);
  const int64_t room = limits.device - limits.idle;
  if (free.fullest.most_bytes <= room || free.schedule.graph.nodes.empty())
    return {std::move(free.schedule), std::move(free.savings), free.fullest.most_bytes};

  Candidate chosen = planner.within(free, {room, limits.host}, donated);
  bool fits = planner.fits(chosen);
  bool offloads_idle = false;
  if (!fits && target.platform().offloads && limits.idle <= limits.host) {
    Candidate alone = planner.within(free, {limits.device, limits.host - limits.idle}, donated);
    fits = offloads_idle = planner.fits(alone);
    if (fits) chosen = std::move(alone);
  }
  const std::optional<int> from =
      fits ? std::nullopt : origin_after_update(chosen.schedule.graph, chosen.fullest.fullest_node, limits.device);
  std::string refusal = fits ? "" : describe_shortfall(chosen.schedule, donated, limits, target);
  return {std::move(chosen.schedule),
          std::move(chosen.savings),
          chosen.fullest.most_bytes,
          true,
          offloads_idle,
          std::move(refusal),
          from};
}

int64_t bytes_needed(const Graph& program, const std::vector<Instruction>& order, const std::vector<bool>& donated,
                     const Target& target) {
  return estimate(program, order, donated, target.cluster).most(&Totals::most_bytes);
}

}  // namespace plait
