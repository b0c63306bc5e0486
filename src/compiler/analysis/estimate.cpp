#include "compiler/analysis/estimate.h"

#include <map>

#include "compiler/analysis/footprint.h"
#include "compiler/analysis/in_flight.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

class Simulation {
 public:
  Simulation(const Graph& program, const std::vector<Instruction>& order, const std::vector<bool>& donated,
             const Cluster& cluster)
      : program_(program),
        order_(order),
        donated_(donated),
        cluster_(cluster),
        footprint_(program, *cluster.platform),
        owner_(footprint_.owner),
        for_peers_(held_for_peers(program, order, footprint_, cluster)),
        commits_late_(std::ranges::count(order, Instruction::Kind::late_commit, &Instruction::kind) > 0),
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
      is_state_[id] = true;
      hold(id);
      hold(id);
      if (program_.values[id].on_host) continue;
      for_holders(id, [&](int s, int64_t bytes) {
        out_.stages[s].most_bytes = out_.stages[s].peak_bytes = out_.stages[s].input_bytes += bytes;
      });
    }
    for (const ValueId id : program_.outputs) {
      if (!program_.values[id].on_host)
        for_holders(id, [&](int s, int64_t bytes) { out_.stages[s].output_bytes += bytes; });
    }
    for (size_t i = 0; i < order_.size(); ++i) follow(i);
    for (const Clock& clock : clocks_) out_.seconds = std::max({out_.seconds, clock.kernels, clock.copies});
    return std::move(out_);
  }

 private:
  struct Clock {
    // When each stream is free.
    double kernels = 0;
    double copies = 0;
    double to_host = 0;
    double from_host = 0;
    // By collective or transfer that is under way: the first of those when it started. And when a transfer ends.
    std::map<int, double> started;
    std::map<int, double> arrives;
    int64_t in_use = 0;
    int64_t on_host = 0;
    // The donated inputs that a first run still holds.
    int64_t held_longer = 0;
    // What the allocator adds.
    int64_t rounding = 0;
  };

  bool is_asynchronous() const { return cluster_.platform->is_asynchronous; }
  bool has(int s, const Stage& stage) const { return stage.is_everywhere() || stage == out_.stages[s].stage; }

  void for_holders(ValueId id, const auto& visit) const {
    for (int s = 0; s < std::ssize(clocks_); ++s) {
      if (has(s, program_.values[id].sharding.stage)) visit(s, local_bytes(program_.values[id]));
    }
  }

  void count(ValueId id, int sign) {
    for_holders(id, [&](int s, int64_t bytes) {
      Clock& clock = clocks_[s];
      program_.values[id].on_host ? clock.on_host += sign * pinned_bytes(bytes) : clock.in_use += sign * bytes;
      if (!program_.values[id].on_host) clock.rounding += sign * (footprint_.bytes[id] - bytes);
      out_.stages[s].host_bytes = std::max(out_.stages[s].host_bytes, clock.on_host);
    });
  }

  void hold(ValueId id) {
    if (holders_[owner_[id]]++ == 0) count(id, 1);
  }

  void let_go(ValueId id) {
    const auto owner = static_cast<ValueId>(owner_[id]);
    if (--holders_[owner] > 0) return;
    count(owner, -1);
    if (is_held_longer_[owner]) for_holders(owner, [&](int s, int64_t bytes) { clocks_[s].held_longer += bytes; });
  }

  void make_results(int n) {
    const Node& node = program_.nodes[n];
    // State goes back into the memory that it came from, unless that is still held from outside.
    if (node.is(ops::kOffload) && node.operands.size() > 1 && holders_[node.operands[1]] == 1) {
      count(node.operands[1], -1);
      ++holders_[node.operands[1]];
    }
    if (node.is(ops::kReload)) is_state_[node.results[0]] = is_state_[node.operands[0]];
    for (const ValueId id : node.results) hold(id);
  }

  void start_transfer(int n) {
    const Node& node = program_.nodes[n];
    for (int s = 0; s < std::ssize(clocks_); ++s) {
      if (!has(s, stage_of(program_, node))) continue;
      Clock& clock = clocks_[s];
      double& link = node.is(ops::kOffload) ? clock.to_host : clock.from_host;
      clock.arrives[n] = link = std::max(link, clock.kernels) + seconds_of(program_, node, cluster_);
    }
  }

  // A result may take over an operand whose last holder is freed straight afterwards.
  //
  // A fused kernel does so only if their strides agree. With `surely`, that counts only for the state that it
  // updates.
  int64_t reused_at(size_t place, bool surely) const {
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
      const bool is_state = node.scope.phase == Phase::update && is_state_[owner_[id]];
      if (surely && (is_held_longer_[owner_[id]] || (node.is(ops::kFused) && !is_state))) continue;
      const int64_t bytes = suits && !program_.values[id].on_host ? local_bytes(program_.values[id]) : 0;
      if (operand < std::ssize(node.operands) && holders_[owner_[id]] == 1 && bytes > 0 &&
          bytes == local_bytes(program_.values[owner_[id]]))
        reusable += bytes;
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
      const ValueId id = program_.inputs[i];
      is_held_longer_[id] = kind == commit && commits_late_ && !program_.values[id].on_host;
      let_go(id);
      donated_[i] = false;
    }
    if (kind == start) {
      for (Clock& clock : clocks_) clock.started[subject] = clock.kernels;
      if (is_transfer(program_.nodes[subject])) start_transfer(subject);
    }
    if (kind == late_commit) {
      for (Clock& clock : clocks_) clock.held_longer = 0;
      is_held_longer_.assign(is_held_longer_.size(), false);
    }
    const bool runs = kind == compute || kind == check || kind == done;
    if (kind == compute || kind == check || kind == (is_asynchronous() ? start : done)) make_results(subject);
    for (int s = 0; runs && s < std::ssize(clocks_); ++s) {
      if (has(s, stage_of(program_, program_.nodes[subject]))) play(subject, s, place);
      clocks_[s].started.erase(subject);
    }
  }

  void play(int n, int s, size_t place) {
    const Node& node = program_.nodes[n];
    Clock& clock = clocks_[s];
    Estimate::OfStage& totals = out_.stages[s];
    const Traffic traffic = collective_of(node) != nullptr ? traffic_of(program_, node) : Traffic{};
    const bool moves = traffic.bytes_received > 0;
    const bool is_kernel = !moves && !is_transfer(node) && (!is_view(node) || footprint_.copies[n]);
    const double seconds = moves       ? seconds_for(traffic, cluster_)
                           : is_kernel ? kernel_seconds(program_, node, cluster_)
                                       : seconds_of(program_, node, cluster_);
    double start = 0;
    // What every stage makes for itself is ready when its own stream gets there.
    for (const ValueId id : node.operands) {
      if (clocks_.size() == 1 || !program_.values[id].sharding.stage.is_everywhere())
        start = std::max(start, ready_[id]);
    }
    if (const auto transfer = clock.arrives.extract(n)) {
      start = transfer.mapped() - seconds;
      clock.kernels = std::max(clock.kernels, transfer.mapped());
    } else if (moves && is_asynchronous()) {
      start = std::max({start, clock.copies, clock.started.at(n)});
      clock.copies = start + seconds;
      clock.kernels = std::max(clock.kernels, clock.copies);
    } else {
      start = std::max(start, clock.kernels);
      clock.kernels = start + seconds;
    }
    for (const ValueId id : node.results) ready_[id] = start + seconds;

    const int64_t in_use = clock.in_use - reused_at(place, false) + footprint_.workspace[n];
    const int64_t most = clock.in_use - reused_at(place, true) + footprint_.workspace[n] + footprint_.allowance[n] +
                         for_peers_[place] + clock.held_longer + clock.rounding + cluster_.platform->scratch_bytes;
    if (most > totals.most_bytes) std::tie(totals.most_bytes, totals.fullest_node) = std::pair{most, n};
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
  const Footprint footprint_;
  const Shape& owner_;
  const Shape for_peers_;
  const bool commits_late_;
  // By value: whether it is an input, or an input's copy from the host.
  std::vector<bool> is_state_ = std::vector<bool>(program_.values.size());
  // By value: whether it is a donated input that a first run, which commits late, still holds.
  std::vector<bool> is_held_longer_ = std::vector<bool>(program_.values.size());
  // By value: for an owner, how many hold the buffer; and when it is made.
  std::vector<int> holders_;
  std::vector<double> ready_;
  std::vector<Clock> clocks_;
  Estimate out_;
};

}  // namespace

Estimate estimate(const Graph& program, const std::vector<Instruction>& order, const std::vector<bool>& donated,
                  const Cluster& cluster) {
  return Simulation(program, order, donated, cluster).run();
}

}  // namespace plait
