#include "compiler/lower/shared_work.h"

#include <algorithm>

#include "compiler/spmd/reshard.h"
#include "ir/ops.h"

namespace plait {
namespace {

// With fewer multiply-adds an element, or in all, the copy and the wait cost more than they save.
constexpr int64_t kMinDepth = 128;
constexpr int64_t kMinWork = int64_t{1} << 23;

// The rows of the product, split further over the devices that would repeat it. Nothing if that does not pay.
std::optional<Tiling> shared_rows(const Graph& program, const Node& node, const Axes& local) {
  const Value& left = program.values[node.operands[0]];
  const Value& result = program.values[node.results[0]];
  const Axes replicas = without(local, result.sharding.axes());
  const int64_t depth = local_size(left.sharding.dims[1], left.type.shape[1], 0);
  const Shape shape = local_shape(result.sharding, result.type.shape, 0);
  if (replicas.empty() || result.per_device || depth < kMinDepth || product(shape) < kMinWork / depth)
    return std::nullopt;
  Tiling rows = result.sharding.dims[0];
  if (rows.empty()) rows.push_back({result.type.shape[0], {}});
  rows.back().axes = rows.back().axes + replicas;
  // Tiles in time must all have the same rows.
  if (std::ranges::any_of(rows.back().axes, &Axis::is_time) && rows.back().size % tile_count(rows.back().axes) != 0)
    return std::nullopt;
  rows = canonical(rows);
  return refines(rows, result.sharding.dims[0], result.type.shape[0]) ? std::optional(rows) : std::nullopt;
}

}  // namespace

Graph share_replicated_matmuls(Graph program, const Axes& local, Matmuls which) {
  if (local.empty()) return program;
  std::vector<Node> nodes;
  std::vector<bool> is_wanted(program.values.size(), which == Matmuls::all);
  for (Node& node : program.nodes) {
    if (node.is(ops::kPermute)) is_wanted[node.results[0]] = true;
    const std::optional<Tiling> rows =
        node.is("aten::mm") && is_wanted[node.operands[0]] ? shared_rows(program, node, local) : std::nullopt;
    if (!rows) {
      nodes.push_back(std::move(node));
      continue;
    }
    const auto with_shared_rows = [&](ValueId id) {
      Value value = program.values[id];
      value.constraint = nullptr;
      value.sharding.dims[0] = *rows;
      return program.add_value(std::move(value));
    };
    const auto copy = [&](ValueId from, ValueId to) {
      const CallPtr uncounted = reshard_call(Collective::Kind::none, program.values[from], program.values[to]);
      nodes.push_back(node_for(node, uncounted, {from}, {to}));
    };
    Node part = node;
    part.operands[0] = with_shared_rows(node.operands[0]);
    part.results[0] = with_shared_rows(node.results[0]);
    copy(node.operands[0], part.operands[0]);
    nodes.push_back(part);
    copy(part.results[0], node.results[0]);
  }
  program.nodes = std::move(nodes);
  return program;
}

}  // namespace plait
