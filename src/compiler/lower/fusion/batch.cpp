#include "compiler/lower/fusion/batch.h"

#include <algorithm>
#include <list>

#include "compiler/analysis/cost.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A kernel's arguments have room for about this many bodies.
constexpr size_t kMaxBodies = 128;
// The search for company ends after this many launches that are not ready.
constexpr int kMaxMisses = 8;

class Batcher {
 public:
  Batcher(const Graph& program, std::vector<Launch> launches, int64_t batch_bytes)
      : program_(program),
        launches_(std::move(launches)),
        batch_bytes_(batch_bytes),
        producers_(program.values.size(), -1),
        last_reader_(program.values.size(), -1),
        emitted_(launches_.size()),
        kin_(launches_.size()) {
    for (int n = 0; n < std::ssize(launches_); ++n) {
      for (const ValueId id : node(n).results) producers_[id] = n;
      for (const ValueId id : node(n).operands) last_reader_[id] = n;
      if (launches_[n].members.empty() || batch_bytes == 0) continue;
      Key key = ops::bodies_of(*node(n).call)[0].structure();
      append_key(key, Sharding{.stage = stage_of(program, node(n))});
      (kin_[n] = &waiting_[key])->push_back(n);
    }
  }

  std::vector<Node> run() {
    for (int n = 0; n < std::ssize(launches_); ++n) {
      if (emitted_[n]) continue;
      const std::vector<int> batch = kin_[n] != nullptr ? take_kin(*kin_[n]) : std::vector{n};
      batch.size() > 1 ? emit_together(batch) : emit(n);
    }
    return std::move(out_);
  }

 private:
  const Node& node(int n) const { return launches_[n].node; }

  // Views, and the collectives of single numbers such as a norm's, can run early at no cost. Processes with
  // graphs of their own would no longer agree on the order of those.
  bool is_ready(ValueId id) const {
    const int n = producers_[id];
    if (n < 0 || emitted_[n]) return true;
    const bool is_free = is_view(node(n)) || (collective_of(node(n)) != nullptr && program_.process_axes.empty() &&
                                              product(program_.type(id).shape) == 1);
    return is_free && is_ready(node(n).operands[0]);
  }

  int64_t added_bytes(int n) const {
    int64_t bytes = 0;
    for (const ValueId id : node(n).results) bytes += local_bytes(program_.values[id]);
    for (const ValueId id : node(n).operands) {
      const auto has_its_type = [&](ValueId result) { return program_.type(result) == program_.type(id); };
      if (last_reader_[id] == n && std::ranges::any_of(node(n).results, has_its_type))
        bytes -= local_bytes(program_.values[id]);
    }
    return std::max<int64_t>(bytes, 0);
  }

  std::vector<int> take_kin(std::list<int>& kin) const {
    std::vector<int> batch{kin.front()};
    kin.pop_front();
    int64_t room = batch_bytes_;
    int misses = 0;
    for (auto next = kin.begin(); next != kin.end() && misses < kMaxMisses && batch.size() < kMaxBodies;) {
      if (added_bytes(*next) > room ||
          !std::ranges::all_of(node(*next).operands, [&](ValueId id) { return is_ready(id); })) {
        ++misses;
        ++next;
        continue;
      }
      room -= added_bytes(*next);
      batch.push_back(*next);
      next = kin.erase(next);
    }
    return batch;
  }

  void emit_operands(int n) {
    for (const ValueId id : node(n).operands) {
      if (producers_[id] >= 0 && !emitted_[producers_[id]]) emit(producers_[id]);
    }
    emitted_[n] = true;
  }

  void emit(int n) {
    emit_operands(n);
    out_.push_back(launches_[n].is_plain ? program_.nodes[launches_[n].members[0]] : node(n));
  }

  void emit_together(const std::vector<int>& batch) {
    Node all = node_for(node(batch[0]), nullptr, {}, {});
    FusionBodies bodies;
    for (const int n : batch) {
      emit_operands(n);
      bodies.push_back(ops::bodies_of(*node(n).call)[0]);
      all.operands.insert(all.operands.end(), node(n).operands.begin(), node(n).operands.end());
      all.results.insert(all.results.end(), node(n).results.begin(), node(n).results.end());
      all.updates_parameter |= node(n).updates_parameter;
      all.may_fail |= node(n).may_fail;
    }
    all.call = ops::fused(std::move(bodies));
    out_.push_back(std::move(all));
  }

  const Graph& program_;
  const std::vector<Launch> launches_;
  int64_t batch_bytes_;
  // By value.
  std::vector<int> producers_;
  std::vector<int> last_reader_;
  std::vector<bool> emitted_;
  // The fused launches that are still to come, by structure and stage, and each launch's list.
  std::map<Key, std::list<int>> waiting_;
  std::vector<std::list<int>*> kin_;
  std::vector<Node> out_;
};

}  // namespace

std::vector<Node> batch_launches(const Graph& program, std::vector<Launch> launches, int64_t batch_bytes) {
  return Batcher(program, std::move(launches), batch_bytes).run();
}

Graph split_launches(const Graph& program, const std::function<bool(int)>& chosen, int64_t least_bytes) {
  Graph out = program.without_nodes();
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    const Node& node = program.nodes[n];
    if (!node.is(ops::kFused) || ops::bodies_of(*node.call).size() == 1 || !chosen(n)) {
      out.nodes.push_back(node);
      continue;
    }
    auto body = ops::bodies_of(*node.call).begin();
    auto operand = node.operands.begin();
    auto result = node.results.begin();
    while (result != node.results.end()) {
      Node& part = out.nodes.emplace_back(node_for(node, nullptr, {}, {}));
      part.updates_parameter = node.updates_parameter;
      part.may_fail = node.may_fail;
      FusionBodies bodies;
      for (int64_t bytes = 0; bodies.empty() || (bytes < least_bytes && result != node.results.end());) {
        const FusionBody& next = bodies.emplace_back(*body++);
        for (size_t i = 0; i < next.operand_count(); ++i)
          bytes += local_bytes(program.values[part.operands.emplace_back(*operand++)]);
        for (size_t r = 0; r < next.result_count(); ++r) part.results.push_back(*result++);
      }
      part.call = ops::fused(std::move(bodies));
    }
  }
  return out;
}

}  // namespace plait
