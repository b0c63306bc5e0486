#include "compiler/analysis/estimate.h"

#include <map>

#include "compiler/analysis/copies.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

class Simulation {
 public:
  Simulation(const Schedule& schedule, const std::vector<bool>& donated, const Cluster& cluster)
      : program_(schedule.graph),
        order_(schedule.order),
        donated_(donated),
        cluster_(cluster),
        copies_(copying_reshapes(program_)),
        owner_(iota(program_.values.size())),
        holders_(program_.values.size()),
        ready_(program_.values.size()) {
    for (const Value& value : program_.values) {
      const Stage& stage = value.sharding.stage;
      if (!stage.is_everywhere() && std::ranges::count(out_.stages, stage, &Estimate::OfStage::stage) == 0)
        out_.stages.push_back({stage});
    }
    if (out_.stages.empty()) out_.stages.emplace_back();
    std::ranges::sort(out_.stages, {}, [](const Estimate::OfStage& each) { return each.stage.index; });
    // Where a device is a core, the time to record the step adds to its own.
    const int recorded =
        program_.nodes.empty() ? 0 : std::ranges::max(program_.nodes, {}, &Node::origin).origin + 1;
    clocks_.resize(out_.stages.size(), {.kernels = is_asynchronous() ? 0 : recorded * cluster.kernel_latency});
  }

  Estimate run() {
    // An input's buffer is held by the program, and until it is donated also from outside.
    for (const ValueId id : program_.inputs) {
      hold(id);
      hold(id);
      for_holders(id,
                  [&](int s, int64_t bytes) { out_.stages[s].peak_bytes = out_.stages[s].input_bytes += bytes; });
    }
    for (const ValueId id : program_.outputs)
      for_holders(id, [&](int s, int64_t bytes) { out_.stages[s].output_bytes += bytes; });
    for (size_t i = 0; i < order_.size(); ++i) follow(i);
    for (const Clock& clock : clocks_) out_.seconds = std::max({out_.seconds, clock.kernels, clock.copies});
    return std::move(out_);
  }

 private:
  struct Clock {
    // When each stream is free.
    double kernels = 0;
    double copies = 0;
    // By collective that is under way: the first of those when it started.
    std::map<int, double> started;
    int64_t in_use = 0;
  };

  bool is_asynchronous() const { return cluster_.platform->is_asynchronous; }
  bool has(int s, const Stage& stage) const { return stage.is_everywhere() || stage == out_.stages[s].stage; }

  void for_holders(ValueId id, const auto& visit) const {
    for (int s = 0; s < std::ssize(clocks_); ++s) {
      if (has(s, program_.values[id].sharding.stage)) visit(s, local_bytes(program_.values[id]));
    }
  }

  void hold(ValueId id) {
    if (holders_[owner_[id]]++ == 0) for_holders(id, [&](int s, int64_t bytes) { clocks_[s].in_use += bytes; });
  }

  void let_go(ValueId id) {
    if (--holders_[owner_[id]] == 0)
      for_holders(static_cast<ValueId>(owner_[id]), [&](int s, int64_t bytes) { clocks_[s].in_use -= bytes; });
  }

  // The copy that ends a shared matmul is not counted as a collective, but takes memory like one.
  void make_results(int n) {
    const Node& node = program_.nodes[n];
    const bool gathers = node.is(ops::kReshard) && traffic_of(program_, node).bytes_received > 0;
    if (is_view(node) && !gathers && !copies_[n]) owner_[node.results[0]] = owner_[node.operands[0]];
    for (const ValueId id : node.results) hold(id);
  }

  // A result may take over an operand whose last holder is freed straight afterwards.
  int64_t reused_at(size_t place) const {
    const Node& node = program_.nodes[order_[place].subject];
    int64_t reusable = 0;
    int64_t made = 0;
    for (size_t i = place + 1; i < order_.size() && order_[i].kind == Instruction::Kind::free; ++i) {
      const ValueId id = order_[i].subject;
      const auto operand = static_cast<int>(std::ranges::find(node.operands, id) - node.operands.begin());
      const auto has_its_dtype = [&](ValueId result) {
        return program_.type(result).dtype == program_.type(id).dtype;
      };
      const bool suits =
          node.is(ops::kFused) ? std::ranges::any_of(node.results, has_its_dtype) : node.call->writes(operand);
      if (operand < std::ssize(node.operands) && holders_[owner_[id]] == 1 && suits)
        reusable += local_bytes(program_.values[id]);
    }
    for (const ValueId id : node.results) made += owner_[id] == id ? local_bytes(program_.values[id]) : 0;
    return std::min(reusable, made);
  }

  void follow(size_t place) {
    using enum Instruction::Kind;
    const auto [kind, subject] = order_[place];
    if (kind == free) let_go(subject);
    const bool overwrites = kind == compute && can_be_undone(Op(program_, program_.nodes[subject]));
    for (size_t i = 0; (kind == commit || overwrites) && i < program_.inputs.size(); ++i) {
      if (!donated_[i] || (overwrites && owner_[program_.nodes[subject].operands[0]] != program_.inputs[i]))
        continue;
      let_go(program_.inputs[i]);
      donated_[i] = false;
    }
    if (kind == start) {
      for (Clock& clock : clocks_) clock.started[subject] = clock.kernels;
    }
    const bool runs = kind == compute || kind == check || kind == done;
    if (kind == compute || kind == check || kind == (is_asynchronous() ? start : done)) make_results(subject);
    for (int s = 0; runs && s < std::ssize(clocks_); ++s) {
      if (has(s, stage_of(program_, program_.nodes[subject]))) play(subject, s, reused_at(place));
      clocks_[s].started.erase(subject);
    }
  }

  void play(int n, int s, int64_t reused) {
    const Node& node = program_.nodes[n];
    Clock& clock = clocks_[s];
    Estimate::OfStage& totals = out_.stages[s];
    const Traffic traffic = collective_of(node) != nullptr ? traffic_of(program_, node) : Traffic{};
    const bool moves = traffic.bytes_received > 0;
    const bool is_kernel = !moves && (!is_view(node) || copies_[n]);
    const double seconds = moves       ? seconds_for(traffic, cluster_)
                           : is_kernel ? kernel_seconds(program_, node, cluster_)
                                       : 0;
    double start = 0;
    // What every stage makes for itself is ready when its own stream gets there.
    for (const ValueId id : node.operands) {
      if (clocks_.size() == 1 || !program_.values[id].sharding.stage.is_everywhere())
        start = std::max(start, ready_[id]);
    }
    if (moves && is_asynchronous()) {
      start = std::max({start, clock.copies, clock.started.at(n)});
      clock.copies = start + seconds;
      clock.kernels = std::max(clock.kernels, clock.copies);
    } else {
      start = std::max(start, clock.kernels);
      clock.kernels = start + seconds;
    }
    for (const ValueId id : node.results) ready_[id] = start + seconds;

    const int64_t in_use = clock.in_use - reused + workspace_of(program_, node, cluster_);
    totals.peak_bytes = std::max(totals.peak_bytes, in_use);
    if (traffic.kind != Collective::Kind::none) totals.bytes_received += traffic.bytes_received;
    if (seconds == 0) return;
    totals.flops += moves ? 0 : flops_of(program_, node);
    out_.events.push_back({s, n, start, seconds, in_use, bytes_moved(program_, node)});
  }

  const Graph& program_;
  const std::vector<Instruction>& order_;
  // By input: whether the hold from outside is still to end.
  std::vector<bool> donated_;
  const Cluster& cluster_;
  const std::vector<bool> copies_;
  // By value: the one whose buffer it is a view of; for those, how many hold the buffer; and when it is made.
  Shape owner_;
  std::vector<int> holders_;
  std::vector<double> ready_;
  std::vector<Clock> clocks_;
  Estimate out_;
};

}  // namespace

Estimate estimate(const Schedule& schedule, const std::vector<bool>& donated, const Cluster& cluster) {
  return Simulation(schedule, donated, cluster).run();
}

}  // namespace plait
