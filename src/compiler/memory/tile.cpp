#include "compiler/memory/tile.h"

#include <algorithm>
#include <map>
#include <set>

#include "compiler/analysis/cost.h"
#include "compiler/lower/fusion/batch.h"
#include "compiler/memory/loops.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

constexpr int64_t kLeastVocabulary = 4096;
constexpr int64_t kMostLossTiles = 64;

Shape shard_of(const Value& value) { return local_shape(value.sharding, value.type.shape, 0); }
bool is_bound_by_arithmetic(const Node& node) { return static_cast<bool>(op_info(op_family(node.call->op)).flops); }

// A launch that several activations share would tie their loops together.
Graph with_activations_apart(const Graph& program, const std::vector<bool>& among) {
  const std::vector<bool> is_weight = weight_flags(program);
  return split_launches(program, [&](int n) {
    return among[n] && program.nodes[n].scope.phase != Phase::update && !is_weight[program.nodes[n].results[0]];
  });
}

// How many tiles the node's result is worth, if it may be logits.
int64_t tiles_for_logits(const Graph& program, const Node& node, const Platform& platform) {
  if ((!node.is("aten::mm") && !node.is("aten::addmm")) || node.scope.phase != Phase::forward) return 0;
  const Value& result = program.values[node.results[0]];
  const int64_t width = result.type.shape[1];
  if (width < kLeastVocabulary || width <= 2 * program.type(node.operands.back()).shape[0]) return 0;
  return std::min(
      {shard_of(result)[0] / platform.tile_rows, local_bytes(result) / platform.tile_bytes, kMostLossTiles});
}

// The nodes that touch the logits or a tensor of their size that comes from them. None if a forward matmul is among
// them, as in a wide layer.
std::vector<int> nodes_of_loss(const Graph& program, const std::vector<std::vector<int>>& users, int head) {
  const int64_t elements = product(program.type(program.nodes[head].results[0]).shape);
  std::set<int> found{head};
  for (const int n : found) {
    const Node& node = program.nodes[n];
    if (n != head && is_bound_by_arithmetic(node)) {
      if (node.scope.phase != Phase::backward) return {};
      continue;
    }
    for (const ValueId id : node.results) {
      if (2 * product(program.type(id).shape) >= elements) found.insert(users[id].begin(), users[id].end());
    }
  }
  return {found.begin(), found.end()};
}

bool any_of(const std::vector<ValueId>& ids, const std::vector<bool>& flags) {
  return std::ranges::any_of(ids, [&](ValueId id) -> bool { return flags[id]; });
}

// Adds the nodes that make a tensor of about that size for the others, such as the gradient of a class loss.
void add_makers(const Graph& program, int64_t elements, std::vector<bool>& nodes) {
  std::vector<bool> is_large(program.values.size());
  for (size_t n = nodes.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    nodes[n] = nodes[n] || any_of(node.results, is_large);
    if (!nodes[n] || is_bound_by_arithmetic(node)) continue;
    for (const ValueId id : node.operands)
      is_large[id] = is_large[id] || 2 * product(program.type(id).shape) >= elements;
  }
}

// By node: whether it is one of `ends`, or lies on a way from one to another and is no matmul.
std::vector<bool> between(const Graph& program, const std::vector<bool>& ends) {
  std::vector<bool> follows(program.values.size());
  for (size_t n = 0; n < ends.size(); ++n) {
    const Node& node = program.nodes[n];
    for (const ValueId id : node.results) follows[id] = ends[n] || any_of(node.operands, follows);
  }
  std::vector<bool> leads(program.values.size());
  std::vector<bool> inside(ends.size());
  for (size_t n = ends.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    inside[n] =
        ends[n] || (any_of(node.results, leads) && any_of(node.results, follows) && !is_bound_by_arithmetic(node));
    for (const ValueId id : node.operands) leads[id] = leads[id] || inside[n];
  }
  return inside;
}

// A tile must hold whole rows of the batch, or a part of one. Even tiles come first, unless they are far larger.
Shape counts_to_try(int64_t tokens, int64_t batch, int64_t ideal) {
  if (tokens % batch != 0) batch = 1;
  const int64_t length = tokens / batch;
  Shape counts;
  for (int64_t count = ideal; count > 1; --count) {
    if (tokens % count == 0) counts.push_back(count);
  }
  const int64_t uneven = ideal < batch ? ceil_div(batch, ceil_div(batch, ideal))
                                       : batch * ceil_div(length, ceil_div(length, ideal / batch));
  counts.insert(std::ranges::find_if(counts, [&](int64_t count) { return 2 * count <= uneven; }), uneven);
  return counts;
}

// A loop holds all that it reads, so a weight that it has gathered transposed is not gathered again for backward.
void share_transposed_gathers(Graph& program, const std::vector<bool>& inside) {
  std::vector<const Node*> makers(program.values.size());
  std::vector<bool> is_read(program.values.size());
  for (size_t n = 0; n < inside.size(); ++n) {
    for (const ValueId id : program.nodes[n].operands) is_read[id] = is_read[id] || inside[n];
  }
  // By weight: its transpose's gathered copy, and the call that transposes.
  std::map<ValueId, std::pair<ValueId, CallPtr>> transposes;
  for (Node& node : program.nodes) {
    for (const ValueId id : node.results) makers[id] = &node;
    if (!node.is(ops::kReshard) || !is_read[node.results[0]] || is_common_collective(program, node)) continue;
    const Value& made = program.values[node.results[0]];
    if (made.type.rank() != 2 || !made.sharding.partial.empty()) continue;
    if (const auto known = transposes.find(node.operands[0]); known != transposes.end()) {
      Sharding flipped = made.sharding;
      std::ranges::reverse(flipped.dims);
      const auto& [copy, transpose] = known->second;
      if (program.values[copy].sharding == flipped && program.type(copy).dtype == made.type.dtype)
        node = node_for(node, transpose, {copy}, node.results);
    } else if (const Node* maker = makers[node.operands[0]]; maker != nullptr && maker->is(ops::kPermute) &&
                                                             Op(program, *maker).integers("dims") == Shape{1, 0}) {
      transposes.try_emplace(maker->operands[0], node.results[0], maker->call);
    }
  }
}

// The matmuls that make logits with that shard, and the nodes from each to its last reader.
struct Losses {
  std::vector<int> heads;
  std::vector<bool> ends;
  std::vector<bool> spanned;

  Losses(const Graph& program, const Shape& shard, const Platform& platform)
      : ends(program.nodes.size()), spanned(ends) {
    const std::vector<std::vector<int>> users = users_of(program);
    for (int n = 0; n < std::ssize(ends); ++n) {
      const Node& node = program.nodes[n];
      if (tiles_for_logits(program, node, platform) < 2 || shard_of(program.values[node.results[0]]) != shard)
        continue;
      const std::vector<int> members = nodes_of_loss(program, users, n);
      if (members.empty()) continue;
      heads.push_back(n);
      for (const int member : members) ends[member] = true;
      std::fill(spanned.begin() + n, spanned.begin() + members.back() + 1, true);
    }
  }
};

std::optional<Rewritten> tile_heads(const Graph& whole, const Shape& shard, const Target& target) {
  Graph program = with_activations_apart(whole, Losses(whole, shard, target.platform()).spanned);
  auto [heads, ends, spanned] = Losses(program, shard, target.platform());
  if (heads.empty()) return std::nullopt;
  const Node& head = program.nodes[heads[0]];
  add_makers(program, product(program.type(head.results[0]).shape), ends);
  const std::vector<bool> allowed = between(program, ends);
  share_transposed_gathers(program, allowed);
  const int64_t batch = local_batch(program);
  for (const int64_t count : counts_to_try(shard[0], batch, tiles_for_logits(program, head, target.platform()))) {
    const Loops loops(program,
                      split_in_time(program, heads, batch, allowed, {kInnerTime, count}, target.platform()));
    if (2 * loops.largest_spill() >= product(shard)) continue;
    if (std::optional<Rewritten> tiled = loops.write(target.cluster)) return tiled;
  }
  return std::nullopt;
}

// The forward nodes that make large activations, matmuls and the like first.
std::vector<int> makers_of_activations(const Graph& program) {
  const std::vector<bool> is_weight = weight_flags(program);
  const auto bytes = [&](int n) {
    const Node& node = program.nodes[n];
    const bool counts = !node.results.empty() && !is_view(node) && !is_weight[node.results[0]] &&
                        node.scope.phase == Phase::forward && program.type(node.results[0]).rank() > 1;
    return counts ? local_bytes(program.values[node.results[0]]) : 0;
  };
  int64_t largest = 1;
  for (int n = 0; n < std::ssize(program.nodes); ++n) largest = std::max(largest, bytes(n));
  std::vector<int> makers;
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    if (bytes(n) * (is_bound_by_arithmetic(program.nodes[n]) ? 64 : 4) >= largest) makers.push_back(n);
  }
  std::ranges::stable_partition(makers, [&](int n) { return is_bound_by_arithmetic(program.nodes[n]); });
  return makers;
}

}  // namespace

std::optional<Rewritten> tile_losses(const Graph& program, const Target& target) {
  std::vector<std::vector<int>> users;
  std::set<Shape> shards;
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    const Node& node = program.nodes[n];
    if (tiles_for_logits(program, node, target.platform()) < 2) continue;
    if (users.empty()) users = users_of(program);
    if (nodes_of_loss(program, users, n).size() > 1) shards.insert(shard_of(program.values[node.results[0]]));
  }
  std::optional<Rewritten> out;
  for (const Shape& shard : shards) {
    std::optional<Rewritten> tiled = tile_heads(out ? out->program : program, shard, target);
    if (!tiled) continue;
    if (out) tiled->savings.insert(tiled->savings.end(), out->savings.begin(), out->savings.end());
    out = std::move(tiled);
  }
  return out;
}

int64_t local_batch(const Graph& program) {
  const std::vector<bool> is_weight = weight_flags(program);
  // The bytes of the activations, by whether a dimension for positions follows, and by their first dimension.
  std::map<std::pair<bool, int64_t>, int64_t> votes{{{false, 1}, 0}};
  for (const Node& node : program.nodes) {
    if (node.results.empty() || node.scope.phase != Phase::forward || is_weight[node.results[0]]) continue;
    const Value& value = program.values[node.results[0]];
    if (value.type.rank() > 1) votes[{value.type.rank() > 2, shard_of(value)[0]}] += local_bytes(value);
  }
  return std::ranges::max_element(votes, {},
                                  [](const auto& vote) { return vote.second * (vote.first.first ? 8 : 1); })
      ->first.second;
}

std::optional<Rewritten> tile_step(const Graph& whole, int64_t tiles, int most_loops, const Target& target) {
  const Graph program = with_activations_apart(whole, std::vector(whole.nodes.size(), true));
  std::vector<bool> allowed;
  int microbatches = 1;
  for (const Node& node : program.nodes) {
    // A pipeline's order is its own.
    if (!stage_of(program, node).is_everywhere()) return std::nullopt;
    allowed.push_back(node.scope.phase != Phase::update);
    microbatches = std::max(microbatches, node.scope.microbatch + 1);
  }
  const Loops loops(program, split_in_time(program, makers_of_activations(program), local_batch(program), allowed,
                                           {kOuterTime, tiles}, target.platform()));
  return loops.count() / microbatches > most_loops ? std::nullopt : loops.write(target.cluster);
}

}  // namespace plait
