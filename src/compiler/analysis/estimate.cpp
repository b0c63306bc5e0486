#include "compiler/analysis/estimate.h"

#include "compiler/lower/overlap.h"
#include "ir/ops.h"

namespace plait {
namespace {

// Follows which values share a buffer, and when each buffer is made and freed.
class Buffers {
 public:
  Buffers(const Graph& program, const std::vector<bool>& donated)
      : program_(program), owner_(iota(program.values.size())), last_use_(program.values.size(), -1) {
    const auto count = static_cast<int>(program.nodes.size());
    int commit_point = 0;
    for (int n = 0; n < count; ++n) {
      const Node& node = program.nodes[n];
      if (is_view(node) && !gathers(node)) owner_[node.results[0]] = owner_[node.operands[0]];
      for (const ValueId id : node.results) last_use_[owner_[id]] = n;
      for (const ValueId id : node.operands) last_use_[owner_[id]] = n;
      if (node.may_fail) commit_point = n;
    }
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      int& last = last_use_[program.inputs[i]];
      last = donated[i] ? std::max(last, commit_point) : count;
    }
    for (const ValueId id : program.outputs) last_use_[owner_[id]] = count;
    freed_.resize(count + 1);
    for (ValueId id = 0; id < std::ssize(owner_); ++id) {
      if (owner_[id] == id && last_use_[id] >= 0) freed_[last_use_[id]].push_back(id);
    }
  }

  int64_t taken_by(int n) const {
    const Node& node = program_.nodes[n];
    int64_t bytes = 0;
    for (const ValueId id : node.results) bytes += owner_[id] == id ? local_bytes(program_.values[id]) : 0;
    return bytes;
  }

  // A result may take over an operand that dies there.
  int64_t reused_by(int n) const {
    const Node& node = program_.nodes[n];
    int64_t bytes = 0;
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      const ValueId id = node.operands[i];
      if (last_use_[owner_[id]] == n && (node.is(ops::kFused) || node.call->writes(i)))
        bytes += local_bytes(program_.values[id]);
    }
    return std::min(bytes, taken_by(n));
  }

  const std::vector<ValueId>& freed_after(int n) const { return freed_[n]; }

 private:
  // The copy that ends a shared product is not counted as a collective, but takes memory like one.
  bool gathers(const Node& node) const {
    return node.is(ops::kReshard) && traffic_of(program_, node).bytes_received > 0;
  }

  const Graph& program_;
  Shape owner_;
  std::vector<int> last_use_;
  std::vector<std::vector<ValueId>> freed_;
};

class Simulation {
 public:
  Simulation(const Graph& program, const std::vector<bool>& donated, const Cluster& cluster)
      : program_(program), cluster_(cluster), buffers_(program, donated), ready_(program.values.size()) {
    for (const Value& value : program.values) {
      const Stage& stage = value.sharding.stage;
      if (!stage.is_everywhere() && std::ranges::count(out_.stages, stage, &Estimate::OfStage::stage) == 0)
        out_.stages.push_back({stage});
    }
    if (out_.stages.empty()) out_.stages.emplace_back();
    std::ranges::sort(out_.stages, {}, [](const Estimate::OfStage& each) { return each.stage.index; });
    // CPU devices have no core to spare, so the time to record the step adds to theirs.
    const int recorded = program.nodes.empty() ? 0 : std::ranges::max(program.nodes, {}, &Node::origin).origin + 1;
    clocks_.resize(out_.stages.size(), {.kernels = cluster.has_gpus ? 0 : recorded * cluster.kernel_latency});
  }

  Estimate run() {
    for (const ValueId id : program_.inputs)
      for_holders(id, [&](int s, int64_t bytes) { out_.stages[s].input_bytes += bytes; });
    for (const ValueId id : program_.outputs)
      for_holders(id, [&](int s, int64_t bytes) { out_.stages[s].output_bytes += bytes; });
    for (size_t s = 0; s < clocks_.size(); ++s)
      clocks_[s].in_use = out_.stages[s].peak_bytes = out_.stages[s].input_bytes;
    for (int n = 0; n < std::ssize(program_.nodes); ++n) {
      for (int s = 0; s < std::ssize(clocks_); ++s) {
        if (has(s, stage_of(program_, program_.nodes[n]))) play(n, s);
      }
      for (const ValueId id : buffers_.freed_after(n))
        for_holders(id, [&](int s, int64_t bytes) { clocks_[s].in_use -= bytes; });
    }
    for (const Clock& clock : clocks_) out_.seconds = std::max({out_.seconds, clock.kernels, clock.copies});
    return std::move(out_);
  }

 private:
  struct Clock {
    // When each stream is free.
    double kernels = 0;
    double copies = 0;
    // The first of those, as it was at each of the stage's nodes so far.
    std::vector<double> history;
    int64_t in_use = 0;
  };

  bool has(int s, const Stage& stage) const { return stage.is_everywhere() || stage == out_.stages[s].stage; }

  void for_holders(ValueId id, const auto& visit) const {
    for (int s = 0; s < std::ssize(clocks_); ++s) {
      if (has(s, program_.values[id].sharding.stage)) visit(s, local_bytes(program_.values[id]));
    }
  }

  void play(int n, int s) {
    const Node& node = program_.nodes[n];
    Clock& clock = clocks_[s];
    Estimate::OfStage& totals = out_.stages[s];
    clock.history.push_back(clock.kernels);
    const Traffic traffic = ops::is_collective(*node.call) ? traffic_of(program_, node) : Traffic{};
    const bool moves = traffic.bytes_received > 0;
    const double seconds = moves ? seconds_for(traffic, cluster_) : seconds_for(program_, node, cluster_);
    double start = 0;
    // What every stage makes for itself is ready when its own stream gets there.
    for (const ValueId id : node.operands) {
      if (clocks_.size() == 1 || !program_.values[id].sharding.stage.is_everywhere())
        start = std::max(start, ready_[id]);
    }
    if (moves && cluster_.has_gpus) {
      const int64_t ahead =
          2 * int64_t{overlap_window(program_.values[node.operands[0]], target_for(cluster_).bucket_bytes)};
      start = std::max(
          {start, clock.copies, clock.history[std::max<int64_t>(std::ssize(clock.history) - 1 - ahead, 0)]});
      clock.copies = start + seconds;
      clock.kernels = std::max(clock.kernels, clock.copies);
    } else {
      start = std::max(start, clock.kernels);
      clock.kernels = start + seconds;
    }
    for (const ValueId id : node.results) ready_[id] = start + seconds;

    clock.in_use += buffers_.taken_by(n);
    const int64_t in_use = clock.in_use - buffers_.reused_by(n) + workspace_of(program_, node, cluster_);
    totals.peak_bytes = std::max(totals.peak_bytes, in_use);
    if (traffic.kind != ops::kNoCollective) totals.bytes_received += traffic.bytes_received;
    if (seconds == 0) return;
    totals.flops += moves ? 0 : flops_of(program_, node);
    out_.events.push_back({s, n, start, seconds, in_use});
  }

  const Graph& program_;
  const Cluster& cluster_;
  const Buffers buffers_;
  // By value.
  std::vector<double> ready_;
  std::vector<Clock> clocks_;
  Estimate out_;
};

}  // namespace

Target target_for(const Cluster& cluster) {
  return Target::of(cluster.devices_per_host, cluster.devices > cluster.devices_per_host, cluster.has_gpus);
}

Estimate estimate(const Graph& program, const std::vector<bool>& donated, const Cluster& cluster) {
  return Simulation(program, donated, cluster).run();
}

}  // namespace plait
