#include "compiler/lower/overlap.h"

#include <algorithm>

#include "ir/ops.h"

namespace plait {

int overlap_window(const Value& value, int64_t bucket_bytes) {
  const int64_t bytes = value.type.bytes() / tile_count(value.sharding.tiled_axes()) + 1;
  return 24 * static_cast<int>(std::clamp<int64_t>(bucket_bytes / bytes, 1, 32));
}

Graph delay_reductions(Graph program, int64_t bucket_bytes) {
  const std::vector<std::vector<int>> users = users_of(program);
  const auto count = static_cast<int>(program.nodes.size());
  // The node before which each one runs. The views of a reduction's result move with it.
  std::vector<int> place(count);
  std::vector<int> limit(program.values.size(), -1);
  std::vector<bool> moves(count);
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    const bool is_reduction = node.is(ops::kReshard) && !program.values[node.operands[0]].sharding.partial.empty();
    const bool is_view = node.is(ops::kPermute) || node.is(ops::kReshape);
    moves[n] = is_reduction || (is_view && limit[node.operands[0]] >= 0);
    if (moves[n])
      limit[node.results[0]] = is_reduction ? n + overlap_window(program.values[node.operands[0]], bucket_bytes)
                                            : limit[node.operands[0]];
  }
  for (int n = count - 1; n >= 0; --n) {
    place[n] = n;
    if (!moves[n]) continue;
    const ValueId result = program.nodes[n].results[0];
    place[n] = std::max(n, limit[result]);
    for (const int user : users[result]) place[n] = std::min(place[n], place[user]);
  }
  Shape order = iota(count);
  std::ranges::stable_sort(order, {}, [&](int64_t n) { return place[n]; });
  reorder(program, order);
  return program;
}

}  // namespace plait
