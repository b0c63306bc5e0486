#include "runtime/executable.h"

#include <algorithm>

#include "base/hash.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

bool has_empty_tile(const Value& value, int64_t device) {
  for (size_t d = 0; d < value.type.shape.size(); ++d) {
    const Tiling& tiling = value.sharding.dims[d];
    if (!tiling.empty() && local_size(tiling, value.type.shape[d], device) == 0) return true;
  }
  return false;
}

PreparedNode::Local localize(const Graph& program, const Node& node, int64_t device) {
  PreparedNode::Local local{.absent = !stage_of(program, node).has(device)};
  if (local.absent) return local;
  device += node.tile;
  for (const ValueId id : node.operands) local.idle |= has_empty_tile(program.values[id], device);
  for (const ValueId id : node.results) {
    const Value& result = program.values[id];
    local.idle |= has_empty_tile(result, device);
    local.result_shapes.push_back(local_shape(result.sharding, result.type.shape, device));
  }
  // The bodies of a fused op are idle one by one, and an empty tile leaves what the others have made.
  local.idle &= !node.is(ops::kFused) && !node.is(ops::kPutTile) && !node.is(ops::kAddMatmul);
  return local;
}

Key key_of_exchange(const Graph& program, const Node& node) {
  const Value source = tile_alone(program.values[node.operands[0]], node.tile);
  Key key{static_cast<int64_t>(source.type.dtype), static_cast<int64_t>(program.type(node.results[0]).dtype)};
  append_key(key, *collective_of(node));
  append_list(key, source.type.shape);
  append_key(key, source.sharding);
  append_key(key, tile_alone(program.values[node.results[0]], node.tile).sharding);
  return key;
}

// Numbers the exchanges between processes, and gives `Executable::common_part`.
uint64_t number_remote_exchanges(Executable& executable, const Topology& topology) {
  const Graph& program = executable.program;
  Key key;
  for (const auto& [kind, n] : executable.instructions) {
    const ExchangePlan* exchange = kind == Instruction::Kind::start ? executable.nodes[n].exchange.get() : nullptr;
    if (exchange == nullptr || !exchange->crosses_processes) continue;
    executable.nodes[n].remote_index = static_cast<int>(key.size());
    key.push_back(static_cast<int64_t>(hash_of(key_of_exchange(program, program.nodes[n]))));
  }
  for (const ValueId id : program.outputs) {
    const Sharding& sharding = program.values[id].sharding;
    if (!independent(sharding.axes(), topology.process_axes())) append_key(key, sharding);
  }
  return key.empty() ? 0 : hash_of(key);
}

// The layers of a model repeat their reshards, and planning one takes time for every pair of devices.
class ExchangePlanner {
 public:
  explicit ExchangePlanner(const Topology& topology) : topology_(topology) {}

  std::shared_ptr<const ExchangePlan> plan(const Graph& program, const Node& node) {
    if (!node.is(ops::kReshard)) return make(program, node);
    auto& known = reshards_[key_of_exchange(program, node)];
    return known ? known : known = make(program, node);
  }

 private:
  std::shared_ptr<const ExchangePlan> make(const Graph& program, const Node& node) const {
    std::optional<ExchangePlan> plan = plan_exchange(program, node, topology_);
    return plan ? std::make_shared<ExchangePlan>(std::move(*plan)) : nullptr;
  }

  Topology topology_;
  std::map<Key, std::shared_ptr<const ExchangePlan>> reshards_;
};

// The kernel is given the last of its references to the value.
void mark_last_use(PreparedNode& node, ValueId id) {
  for (PreparedNode::Use& result : node.results) result.is_last |= result.id == id;
  const auto last = std::ranges::find(node.operands.rbegin(), node.operands.rend(), id, &PreparedNode::Use::id);
  if (last != node.operands.rend()) last->is_last = true;
}

}  // namespace

void Counts::add(const Counts& other) {
  for (const auto& [kind, count] : other.collectives) collectives[kind] += count;
  for (const auto& [op, count] : other.gathered_ops) gathered_ops[op] += count;
  for (const auto& [op, count] : other.host_ops) host_ops[op] += count;
  bytes_received.resize(std::max(bytes_received.size(), other.bytes_received.size()));
  for (size_t d = 0; d < other.bytes_received.size(); ++d) bytes_received[d] += other.bytes_received[d];
}

Executable::Executable(Schedule schedule, const Topology& topology, const Backend& backend)
    : program(std::move(schedule.graph)) {
  const int64_t device_count = topology.device_count();
  // A mesh that serves only to plan may be larger than the runtime.
  for (const Value& value : program.values) {
    for (const Axis& axis : value.sharding.axes()) {
      TORCH_CHECK(axis.is_time() || device_count % axis.end() == 0,
                  "plait: the program reads a value that is split over devices that are not there.");
    }
  }
  counts.bytes_received.resize(device_count);
  ExchangePlanner planner(topology);
  for (const Node& node : program.nodes) {
    PreparedNode& prepared = nodes.emplace_back();
    for (int i = 0; i < std::ssize(node.operands); ++i)
      prepared.operands.push_back({.id = node.operands[i], .written = node.call->writes(i)});
    for (const ValueId id : node.results) prepared.results.push_back({.id = id, .dtype = program.type(id).dtype});
    for (const int64_t device : topology.local_devices())
      prepared.locals.push_back(localize(program, node, device));
    if (node.gathered) ++counts.gathered_ops[node.call->op];
    prepared.exchange = planner.plan(program, node);
    prepared.is_transfer = is_transfer(node);
    if (prepared.is_transfer) continue;
    if (!prepared.exchange) {
      prepared.kernel = backend.kernel_for(program, node);
      prepared.can_be_undone = can_be_undone(Op(program, node));
      if (backend.runs_on_host(program, node)) ++counts.host_ops[node.call->op];
      continue;
    }
    prepared.exchange_index = exchange_count++;
    const Collective& collective = prepared.exchange->collective;
    if (collective.kind == Collective::Kind::none) continue;
    if (collective.half != Collective::Half::gather) ++counts.collectives[to_string(collective.kind)];
    for (int64_t device = 0; device < device_count; ++device) {
      counts.bytes_received[device] += prepared.exchange->roles[device].bytes_received;
    }
  }
  for (const Instruction& instruction : schedule.order) {
    if (instruction.kind == Instruction::Kind::late_commit) first_commit = instruction.kind;
    if (instruction.kind == Instruction::Kind::late_commit || instruction.kind == Instruction::Kind::commit) {
      for (const int64_t device : topology.local_devices())
        growth[instruction.kind].push_back(
            growth_after(program, {&instruction, std::to_address(schedule.order.end())}, device));
    }
    if (instruction.kind == Instruction::Kind::free) {
      mark_last_use(nodes[instructions.back().subject], instruction.subject);
    } else {
      instructions.push_back(instruction);
    }
  }
  if (topology.process_count > 1) common_part = number_remote_exchanges(*this, topology);
}

}  // namespace plait
