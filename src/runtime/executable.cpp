#include "runtime/executable.h"

#include <algorithm>

#include "compiler/lower/overlap.h"
#include "compiler/spmd/reshard.h"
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

Step::Local localize(const Graph& program, const Node& node, int64_t device) {
  Step::Local local{.absent = !stage_of(program, node).has(device)};
  if (local.absent) return local;
  for (const ValueId id : node.operands) local.idle |= has_empty_tile(program.values[id], device);
  for (const ValueId id : node.results) {
    const Value& result = program.values[id];
    local.idle |= has_empty_tile(result, device);
    local.result_shapes.push_back(local_shape(result.sharding, result.type.shape, device));
  }
  return local;
}

// The layers of a model repeat their reshards, and planning one takes time for every pair of devices.
class ExchangePlanner {
 public:
  explicit ExchangePlanner(const Topology& topology) : topology_(topology) {}

  std::shared_ptr<const ExchangePlan> plan(const Graph& program, const Node& node) {
    if (!node.is(ops::kReshard)) return make(program, node);
    const Value& source = program.values[node.operands[0]];
    Key key{static_cast<int64_t>(source.type.dtype)};
    append_list(key, std::get<std::string>(node.call->find("kind")->value));
    append_list(key, source.type.shape);
    append_key(key, source.sharding);
    append_key(key, program.values[node.results[0]].sharding);
    auto& known = reshards_[key];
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

void schedule_offers(const Graph& program, std::vector<Step>& steps, int64_t bucket_bytes) {
  std::vector<int> ready_at(program.values.size());
  // The stage that gives must not go on to other work first.
  const auto changes_stage = [&](int n) {
    return stage_of(program, program.nodes[n]) != program.values[program.nodes[n].operands[0]].sharding.stage;
  };
  for (int n = 0; n < std::ssize(steps); ++n) {
    const Node& node = program.nodes[n];
    for (const ValueId result : node.results) ready_at[result] = n + 1;
    if (!steps[n].exchange) continue;
    const int window = overlap_window(program.values[node.operands[0]], bucket_bytes);
    steps[std::max(ready_at[node.operands[0]], changes_stage(n) ? 0 : n - 2 * window)].offers.push_back(n);
  }
  // An offer waits for company for at most two thirds of the way to its step.
  size_t deadline = steps.size();
  for (size_t n = 0; n < steps.size(); ++n) {
    for (const int later : steps[n].offers) {
      if (steps[later].exchange->crosses_processes)
        deadline = std::min(deadline, changes_stage(later) ? n : (n + 2 * later) / 3);
    }
    steps[n].flushes = n == deadline;
    if (steps[n].flushes) deadline = steps.size();
  }
}

void mark_last_uses(const Graph& program, std::vector<Step>& steps) {
  std::vector<bool> read_later = output_flags(program);
  for (size_t n = steps.size(); n-- > 0;) {
    for (Step::Use& result : steps[n].results) result.is_last = !read_later[result.id];
    for (Step::Use& operand : std::views::reverse(steps[n].operands)) {
      operand.is_last = !read_later[operand.id];
      read_later[operand.id] = true;
    }
  }
}

}  // namespace

void Counts::add(const Counts& other) {
  for (const auto& [kind, count] : other.collectives) collectives[kind] += count;
  for (const auto& [op, count] : other.gathered_ops) gathered_ops[op] += count;
  bytes_received.resize(other.bytes_received.size());
  for (size_t d = 0; d < bytes_received.size(); ++d) bytes_received[d] += other.bytes_received[d];
}

Executable::Executable(Graph compiled, const Topology& topology) : program(std::move(compiled)) {
  const int64_t device_count = topology.device_count();
  // A mesh that serves only to plan may be larger than the runtime.
  for (const Value& value : program.values) {
    for (const Axis& axis : value.sharding.axes()) {
      TORCH_CHECK(device_count % axis.end() == 0,
                  "plait: the program reads a value that is split over devices that are not there.");
    }
  }
  counts.bytes_received.resize(device_count);
  ExchangePlanner planner(topology);
  for (const Node& node : program.nodes) {
    Step& step = steps.emplace_back();
    for (int i = 0; i < std::ssize(node.operands); ++i)
      step.operands.push_back({.id = node.operands[i], .written = node.call->writes(i)});
    for (const ValueId id : node.results) step.results.push_back({.id = id, .dtype = program.type(id).dtype});
    for (const int64_t device : topology.local_devices()) step.locals.push_back(localize(program, node, device));
    if (node.may_fail) commit_point = steps.size();
    if (node.gathered) ++counts.gathered_ops[node.call->op];
    step.exchange = planner.plan(program, node);
    if (!step.exchange) {
      step.kernel = make_kernel(program, node, topology.on_gpus);
      continue;
    }
    step.exchange_index = exchange_count++;
    if (step.exchange->kind == ops::kNoCollective) continue;
    if (step.exchange->kind != to_string(Collective::rest_of_all_reduce)) ++counts.collectives[step.exchange->kind];
    for (int64_t device = 0; device < device_count; ++device) {
      counts.bytes_received[device] += step.exchange->roles[device].bytes_received;
    }
  }
  mark_last_uses(program, steps);
  schedule_offers(program, steps, topology.target().bucket_bytes);
  const auto first_update = std::ranges::find_if(program.nodes, &Node::updates_parameter);
  first_commit_point = std::max<size_t>(commit_point, first_update - program.nodes.begin());
}

}  // namespace plait
