#include "runtime/comm/exchange_plan.h"

#include <algorithm>

#include "compiler/ops/op.h"
#include "ir/ops.h"
#include "sharding/groups.h"

namespace plait {
namespace {

std::vector<Piece> pieces_for(const Graph& program, const Node& node, int64_t device) {
  const Op op(program, node);
  const Value& source = program.values[node.operands[0]];
  const Shape& shape = source.type.shape;
  if (node.is(ops::kReshard)) {
    return reshard_pieces(shape, source.sharding, program.values[node.results[0]].sharding, device);
  }
  if (node.is(ops::kRotate)) {
    const Axes ring = axes_of(source.sharding.dims[op.integer("dim")]);
    const int64_t before = (tile_index(ring, device) + tile_count(ring) - 1) % tile_count(ring);
    if (!stage_of(program, node).has(device)) return {};
    return {whole_piece(local_shape(source.sharding, shape, device), with_tile_index(ring, device, before))};
  }
  if (node.is(ops::kSendTo)) {
    const int64_t peer = op.integers("sources")[device];
    return peer < 0 ? std::vector<Piece>{} : std::vector{whole_piece(shape, peer)};
  }
  const Shape members = op.integers("members");
  const int64_t size = op.integer("group_size");
  const auto first = members.begin() + (std::ranges::find(members, device) - members.begin()) / size * size;
  return GroupExchange{op.integer("split_dim"), op.integer("concat_dim")}.pieces(shape, {first, first + size},
                                                                                 device);
}

}  // namespace

std::optional<ExchangePlan> plan_exchange(const Graph& program, const Node& node, const Topology& topology) {
  if (!ops::is_collective(*node.call)) return std::nullopt;
  const Op op(program, node);
  const Value& source = program.values[node.operands[0]];
  ExchangePlan plan{
      std::get<std::string>(op.attribute("kind")),
      op.has("reduction") ? static_cast<Reduction>(op.integer("reduction")) : source.sharding.reduction, false,
      std::vector<ExchangePlan::Role>(topology.device_count())};
  bool moves_data = false;
  for (int64_t device = 0; device < topology.device_count(); ++device) {
    ExchangePlan::Role& role = plan.roles[device];
    role.pieces = pieces_for(program, node, device);
    for (const Piece& piece : role.pieces) {
      for (const int64_t peer : piece.peers) {
        if (peer == device) continue;
        role.bytes_received += piece.elements() * element_bytes(source.type.dtype);
        moves_data = true;
        plan.crosses_processes |= topology.process_of(peer) != topology.process_of(device);
        if (!topology.is_local(peer)) continue;
        if (!topology.is_local(device)) {
          plan.roles[peer].sends.push_back({device, {{}, piece.spans}});
        } else if (std::ranges::count(role.neighbours, peer) == 0) {
          role.neighbours.push_back(peer);
          ++plan.roles[peer].readers;
        }
      }
    }
    if (!topology.is_local(device)) role.pieces = {};
  }
  if (!moves_data) plan.kind = ops::kNoCollective;
  return plan;
}

}  // namespace plait
