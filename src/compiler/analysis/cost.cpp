#include "compiler/analysis/cost.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

// Device 0 has the first tile of every dimension, and none is larger.
Shape largest_shard(const Value& value) { return local_shape(value.sharding, value.type.shape, 0); }

int64_t bytes_for_reshard(const Value& from, const Value& to, Collective::Kind kind) {
  const int64_t parts = tile_count(without(from.sharding.partial, to.sharding.partial));
  // The share of its target that a device has already.
  double own = kind == Collective::Kind::collective_permute ? 0 : 1;
  const Shape before = largest_shard(from);
  const Shape after = largest_shard(to);
  for (size_t d = 0; d < after.size(); ++d) {
    const Tiling& had = from.sharding.dims[d];
    const Tiling& wanted = to.sharding.dims[d];
    if (had.empty() || had == wanted || refines(wanted, had, from.type.shape[d])) continue;
    const bool grows = refines(had, wanted, from.type.shape[d]);
    // If device 0 has all of a short dimension, the others have none.
    const int64_t held = before[d] < after[d] ? before[d] : 0;
    own *= grows ? static_cast<double>(held) / static_cast<double>(std::max<int64_t>(after[d], 1))
                 : 1.0 / static_cast<double>(tile_count(axes_of(had)));
  }
  const int64_t part_bytes = product(after) * element_bytes(from.type.dtype);
  return std::llround(static_cast<double>(part_bytes) * (static_cast<double>(parts) - own));
}

}  // namespace

int64_t local_bytes(const Value& value) {
  int64_t bytes = element_bytes(value.type.dtype);
  for (size_t d = 0; d < value.type.shape.size(); ++d)
    bytes *= local_size(value.sharding.dims[d], value.type.shape[d], 0);
  return bytes;
}

int64_t pinned_bytes(int64_t bytes) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))); }

double transfer_seconds(int64_t bytes, const Cluster& cluster) {
  return cluster.link_latency + static_cast<double>(bytes) / cluster.host_bandwidth;
}

Traffic traffic_of(const Graph& program, const Node& node) {
  const Collective& collective = *collective_of(node);
  const Value& from = program.values[node.operands[0]];
  const Value& to = program.values[node.results[0]];
  int64_t bytes = local_bytes(to);
  if (node.is(ops::kReshard)) {
    bytes = bytes_for_reshard(from, to, collective.kind);
  } else if (!collective.groups.empty()) {
    const int64_t size = std::ssize(collective.groups[0]);
    bytes = local_bytes(from) / (collective.split_dim < 0 ? 1 : size) * (size - 1);
  }
  return {bytes == 0 ? Collective::Kind::none : collective.kind, collective.axes, bytes};
}

double seconds_for(const Traffic& traffic, const Cluster& cluster) {
  if (traffic.bytes_received == 0) return 0;
  const auto members = static_cast<double>(std::max<int64_t>(tile_count(traffic.axes), 2));
  const auto on_host =
      static_cast<double>(tile_count(shared_axes(traffic.axes, joined({{1, cluster.devices_per_host}}))));
  const bool crosses = tile_count(traffic.axes) > static_cast<int64_t>(on_host);
  // A device reads each of its peers directly. In a permutation, the slowest has its one peer on another host.
  const bool has_one_peer = traffic.kind == Collective::Kind::collective_permute;
  const double far = !crosses ? 0 : has_one_peer ? 1 : (members - on_host) / (members - 1);
  const auto bytes = static_cast<double>(traffic.bytes_received);
  return (crosses ? cluster.network_latency : cluster.link_latency) +
         std::max(bytes * far / cluster.network_bandwidth, bytes * (1 - far) / cluster.link_bandwidth);
}

double flops_of(const Graph& program, const Node& node) {
  const Op op(program, node);
  const auto& flops = op_info(op.family()).flops;
  return flops ? flops(op) : 0;
}

int64_t bytes_moved(const Graph& program, const Node& node) {
  if (node.is(ops::kUpdateSlice)) return 2 * local_bytes(program.values[node.operands[1]]);
  if (node.is(ops::kPutTile)) return 2 * local_bytes(program.values[node.operands[0]]);
  if (node.is(ops::kMmRest)) {
    // It goes through the one matrix that lacks the ragged dimension.
    const Op op(program, node);
    return local_bytes(op.value(op.tensor(std::array{"mat2", "mat1", "out"}.at(op.integer("dim")))));
  }
  int64_t bytes = 0;
  for (const ValueId id : node.results) bytes += local_bytes(program.values[id]);
  const int64_t most = op_info(op_family(node.call->op)).is_lookup ? bytes : std::numeric_limits<int64_t>::max();
  for (const ValueId id : node.operands) bytes += std::min(local_bytes(program.values[id]), most);
  return bytes;
}

double kernel_seconds(const Graph& program, const Node& node, const Cluster& cluster) {
  const double flops = flops_of(program, node);
  const bool is_half =
      flops > 0 && element_bytes(program.type(node.operands[node.is(ops::kAddMatmul) ? 1 : 0]).dtype) == 2;
  const double arithmetic = flops / (is_half ? cluster.half_flops : cluster.flops);
  const double traffic = static_cast<double>(bytes_moved(program, node)) / cluster.memory_bandwidth;
  return cluster.kernel_latency +
         (cluster.platform->is_asynchronous ? std::max(arithmetic, traffic) : arithmetic + traffic);
}

double seconds_of(const Graph& program, const Node& node, const Cluster& cluster) {
  if (collective_of(node) != nullptr) return seconds_for(traffic_of(program, node), cluster);
  if (is_transfer(node)) return transfer_seconds(local_bytes(program.values[node.results[0]]), cluster);
  return is_view(node) ? 0 : kernel_seconds(program, node, cluster);
}

}  // namespace plait
