#include "compiler/analysis/cost.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/ops/op.h"
#include "compiler/spmd/reshard.h"
#include "ir/ops.h"

namespace plait {
namespace {

// Device 0 has the first tile of every dimension, and none is larger.
Shape largest_shard(const Value& value) { return local_shape(value.sharding, value.type.shape, 0); }

double elements(const Value& value) { return static_cast<double>(product(largest_shard(value))); }

Traffic traffic_of_reshard(const Value& from, const Value& to, std::string kind) {
  Traffic traffic{std::move(kind), without(from.sharding.partial, to.sharding.partial)};
  const int64_t parts = tile_count(traffic.axes);
  // The share of its target that a device has already.
  double own = traffic.kind == to_string(Collective::collective_permute) ? 0 : 1;
  const Shape before = largest_shard(from);
  const Shape after = largest_shard(to);
  for (size_t d = 0; d < after.size(); ++d) {
    const Tiling& had = from.sharding.dims[d];
    const Tiling& wanted = to.sharding.dims[d];
    if (had.empty() || had == wanted || refines(wanted, had, from.type.shape[d])) continue;
    const bool grows = refines(had, wanted, from.type.shape[d]);
    traffic.axes = traffic.axes + without(axes_of(had), grows ? axes_of(wanted) + traffic.axes : traffic.axes);
    // If device 0 has all of a short dimension, the others have none.
    const int64_t held = before[d] < after[d] ? before[d] : 0;
    own *= grows ? static_cast<double>(held) / static_cast<double>(std::max<int64_t>(after[d], 1))
                 : 1.0 / static_cast<double>(tile_count(axes_of(had)));
  }
  if (from.sharding.stage != to.sharding.stage) traffic.axes = traffic.axes + from.sharding.stage.axes;
  traffic.bytes_received = std::llround(static_cast<double>(local_bytes(to)) * (static_cast<double>(parts) - own));
  return traffic;
}

// The axes on which the members of the first group differ, if they are digits of the plain order.
Axes axes_of_group(const Shape& members) {
  Axes axes;
  for (int64_t place = 1; place < std::ssize(members); place *= axes.front().size) {
    const int64_t stride = members[place] - members[0];
    int64_t size = 2;
    while (place * size < std::ssize(members) && members[place * size] == members[0] + size * stride) ++size;
    if (stride <= 0) return {};
    axes.insert(axes.begin(), {stride, size});
  }
  return axes;
}

double attention_flops(const Graph& program, const Op& op) {
  const auto shard = [&](const char* name) {
    return largest_shard(program.values[op.node().operands[op.tensor(name).index]]);
  };
  const bool halved = op.flag("is_causal") && (op.flag("striped") || !op.tensor("block"));
  // Backward computes the scores again, and then four products.
  const double products = op.tensor("grad_out") ? 5 : 2;
  return (halved ? 1 : 2) * products * static_cast<double>(product(shard("query"))) *
         static_cast<double>(shard(op.tensor("block") ? "block" : "key")[2]);
}

double convolution_flops(const Graph& program, const Op& op) {
  const auto value = [&](const Slot& slot) -> const Value& {
    return program.values[op.node().operands[slot.index]];
  };
  const Slot gradient = op.tensor("grad_output");
  const Value& output = gradient ? value(gradient) : program.values[op.node().results[0]];
  const Value& weight = value(op.tensor("weight"));
  const double passes = gradient ? (op.result(0) ? 1 : 0) + (op.result(1) ? 1 : 0) : 1;
  return 2 * passes * elements(op.flag("transposed") ? value(op.tensor("input")) : output) * elements(weight) /
         static_cast<double>(std::max<int64_t>(largest_shard(weight)[0], 1));
}

}  // namespace

int64_t local_bytes(const Value& value) { return product(largest_shard(value)) * element_bytes(value.type.dtype); }

Traffic traffic_of(const Graph& program, const Node& node) {
  const Op op(program, node);
  const Value& from = program.values[node.operands[0]];
  const Value& to = program.values[node.results[0]];
  Traffic traffic{std::get<std::string>(op.attribute("kind")), {}, local_bytes(to)};
  if (node.is(ops::kReshard)) {
    traffic = traffic_of_reshard(from, to, traffic.kind);
  } else if (node.is(ops::kRotate)) {
    traffic.axes = axes_of(from.sharding.dims[op.integer("dim")]);
  } else if (node.is(ops::kGroupExchange)) {
    const int64_t size = op.integer("group_size");
    Shape members = op.integers("members");
    members.resize(size);
    traffic.axes = axes_of_group(members);
    traffic.bytes_received = local_bytes(from) / (op.integer("split_dim") < 0 ? 1 : size) * (size - 1);
  }
  if (traffic.bytes_received == 0) traffic.kind = to_string(Collective::none);
  return traffic;
}

double seconds_for(const Traffic& traffic, const Cluster& cluster) {
  if (traffic.bytes_received == 0) return 0;
  const auto members = static_cast<double>(std::max<int64_t>(tile_count(traffic.axes), 2));
  const auto on_host =
      static_cast<double>(tile_count(shared_axes(traffic.axes, joined({{1, cluster.devices_per_host}}))));
  const bool crosses = tile_count(traffic.axes) > static_cast<int64_t>(on_host);
  // A device reads each of its peers directly. In a permutation, the slowest has its one peer on another host.
  const bool has_one_peer = traffic.kind == to_string(Collective::collective_permute);
  const double far = !crosses ? 0 : has_one_peer ? 1 : (members - on_host) / (members - 1);
  const auto bytes = static_cast<double>(traffic.bytes_received);
  return (crosses ? cluster.network_latency : cluster.link_latency) +
         std::max(bytes * far / cluster.network_bandwidth, bytes * (1 - far) / cluster.link_bandwidth);
}

double flops_of(const Graph& program, const Node& node) {
  const Op op(program, node);
  const std::string_view family = op.family();
  if (op.tensor("query")) return attention_flops(program, op);
  if (family.starts_with("convolution")) return convolution_flops(program, op);
  const bool adds = family == "addmm" || family == "baddbmm" || family == "addmv";
  if (!adds && family != "mm" && family != "bmm" && family != "mv" && family != "_grouped_mm") return 0;
  const Value& left = program.values[node.operands[adds ? 1 : 0]];
  const Value& right = program.values[node.operands[adds ? 2 : 1]];
  const Value& result = program.values[node.results[0]];
  if (family != "_grouped_mm") return 2 * elements(result) * static_cast<double>(largest_shard(left).back());
  // The rows are taken to be shared equally by the groups.
  const Value& by_group = result.type.rank() == 3 ? result : right;
  const int64_t shares = left.type.rank() == 2 ? tile_count(axes_of(by_group.sharding.dims[0])) : 1;
  return 2 * elements(left) * static_cast<double>(largest_shard(right).back()) / static_cast<double>(shares);
}

int64_t workspace_of(const Graph& program, const Node& node, const Cluster& cluster) {
  if (cluster.has_gpus || !Op(program, node).family().starts_with("convolution")) return 0;
  // oneDNN copies the images and the weight into a layout of its own.
  int64_t bytes = node.is("aten::convolution") ? local_bytes(program.values[node.results[0]]) : 0;
  for (const ValueId id : node.operands) bytes += local_bytes(program.values[id]);
  return bytes;
}

double seconds_for(const Graph& program, const Node& node, const Cluster& cluster) {
  if (is_view(node)) return 0;
  int64_t bytes = 0;
  for (const ValueId id : node.results) bytes += local_bytes(program.values[id]);
  // A lookup reads no more of its table than it gives.
  const int64_t most = Op(program, node).family() == "embedding" ? bytes : std::numeric_limits<int64_t>::max();
  for (const ValueId id : node.operands) bytes += std::min(local_bytes(program.values[id]), most);
  const double flops = flops_of(program, node);
  const bool is_half = flops > 0 && element_bytes(program.type(node.operands[0]).dtype) == 2;
  const double arithmetic = flops / (is_half ? cluster.half_flops : cluster.flops);
  const double traffic = static_cast<double>(bytes) / cluster.memory_bandwidth;
  // A core packs a product's operands before it multiplies them. A GPU does both at once.
  return cluster.kernel_latency + (cluster.has_gpus ? std::max(arithmetic, traffic) : arithmetic + traffic);
}

}  // namespace plait
