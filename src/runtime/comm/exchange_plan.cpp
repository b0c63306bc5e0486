#include "runtime/comm/exchange_plan.h"

#include <algorithm>

#include "ir/ops.h"

namespace plait {
namespace {

std::vector<Piece> pieces_for(const Graph& program, const Node& node, int64_t device) {
  const Collective& collective = *collective_of(node);
  const Value source = tile_alone(program.values[node.operands[0]], node.tile);
  const Shape& shape = source.type.shape;
  if (node.is(ops::kReshard))
    return reshard_pieces(shape, source.sharding, tile_alone(program.values[node.results[0]], node.tile).sharding,
                          device);
  for (const Shape& group : collective.groups) {
    if (std::ranges::count(group, device) > 0)
      return GroupExchange{collective.split_dim, collective.concat_dim}.pieces(shape, group, device);
  }
  if (!collective.sources.empty()) {
    const int64_t peer = collective.sources[device];
    return peer < 0 ? std::vector<Piece>{} : std::vector{whole_piece(shape, peer)};
  }
  if (!stage_of(program, node).has(device)) return {};
  const Axes& ring = collective.axes;
  const int64_t before = (tile_index(ring, device) + tile_count(ring) - 1) % tile_count(ring);
  return {whole_piece(local_shape(source.sharding, shape, device), with_tile_index(ring, device, before))};
}

}  // namespace

std::optional<ExchangePlan> plan_exchange(const Graph& program, const Node& node, const Topology& topology) {
  const Collective* collective = collective_of(node);
  if (collective == nullptr) return std::nullopt;
  const Value& source = program.values[node.operands[0]];
  ExchangePlan plan{*collective, source.type.dtype, program.type(node.results[0]).dtype, false,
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
  if (!moves_data) plan.collective.kind = Collective::Kind::none;
  return plan;
}

}  // namespace plait
