#include "compiler/memory/evict.h"

#include <algorithm>
#include <map>
#include <queue>

#include "compiler/analysis/cost.h"
#include "compiler/memory/tenancy.h"
#include "compiler/spmd/simplify.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A tensor that is needed again within this share of the step is hardly worth giving up.
constexpr double kNear = 0.04;
// A tensor goes to the host and back. A weight comes for forward, backward and the update, and then goes.
constexpr double kTrips = 2;
constexpr double kTripsOfAWeight = 4;
// Past this many times its nodes, a program is given up on.
constexpr size_t kMostGrowth = 6;

class Evictor {
 public:
  Evictor(const Graph& program, const std::vector<bool>& donated, const std::vector<ValueId>& successors,
          Budget budget, const Cluster& cluster)
      : program_(program),
        cluster_(cluster),
        budget_(budget),
        tenancy_(program, donated, cluster),
        count_(static_cast<int>(program.nodes.size())),
        states_(program.values.size()),
        due_(count_ + 2),
        out_{{program.without_nodes()}} {
    std::vector<Stage> stages{{}};
    for (ValueId id = 0; id < std::ssize(states_); ++id) {
      const Stage& stage = program.values[id].sharding.stage;
      states_[id].stage = std::ranges::find(stages, stage) - stages.begin();
      if (states_[id].stage == stages.size()) stages.push_back(stage);
      for (const int use : tenant(id).uses) due_[use].push_back(id);
    }
    stages_.resize(stages.size());
    stages_[0].in_use = cluster.platform->scratch_bytes;
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const ValueId id = states_[program.inputs[i]].current = program.inputs[i];
      states_[id].successor = successors[i] < 0 ? -1 : same_tensor(successors[i]);
      due_[std::max(tenant(id).held_until - 1, 0)].push_back(id);
      admit(id);
      nominate(id);
    }
    for (const ValueId id : program.outputs) {
      State& state = states_[tenancy_.owner(id)];
      (same_tensor(id) == tenancy_.owner(id) ? state.is_output : state.is_viewed_by_output) = true;
    }
  }

  Evicted run() {
    for (; now_ < count_; ++now_) {
      const Node& node = program_.nodes[now_];
      if (!tenancy_.is_view(now_)) {
        emit(now_);
      } else if (tenant(tenancy_.owner(node.results[0])).is_resident) {
        name_of(node.results[0]);
      }
      const std::vector<ValueId> due = std::exchange(due_[now_], {});
      for (const ValueId id : due) {
        const std::vector<int>& uses = tenant(id).uses;
        if (tenant(id).last_use() > now_)
          keep_sources(id, std::ranges::lower_bound(uses, now_, std::greater<>())[-1]);
      }
      for (const ValueId id : due) review(id);
    }
    write_outputs();
    insert_first_reloads();
    drop_unread_nodes(out_.program);
    return std::move(out_);
  }

 private:
  struct State {
    size_t stage = 0;
    // Its id in the new program. That of a view is good for as long as its owner is `viewed`.
    ValueId current = -1;
    ValueId viewed = -1;
    int pins = 0;
    // The last nodes for whose sake it was read, and was brought back.
    int read_at = -1;
    int restored_at = -1;
    // Tells its newest entry among the candidates.
    int nomination = 0;
    // For an input: its next value. For that, once the input is offloaded: the input's copy on the host.
    ValueId successor = -1;
    ValueId home = -1;
    bool is_output = false;
    bool is_viewed_by_output = false;
  };
  struct Candidate {
    double score;
    ValueId id;
    int nomination;

    bool operator<(const Candidate& other) const { return std::tie(score, id) > std::tie(other.score, other.id); }
  };
  struct OfStage {
    int64_t in_use = 0;
    int64_t on_host = 0;
    int64_t host_peak = 0;
    std::priority_queue<Candidate> candidates;
  };
  struct Choice {
    double score;
    int use = -1;
    bool offloads = false;
    Chain chain{};
  };

  Tenant& tenant(ValueId id) { return tenancy_.tenants[id]; }
  OfStage& stage(ValueId id) { return stages_[states_[id].stage]; }
  std::vector<Node>& nodes() { return out_.program.nodes; }
  ValueId add_like(ValueId id, bool on_host = false) {
    Value value = program_.values[id];
    value.on_host = on_host;
    return out_.program.add_value(std::move(value));
  }

  // Goes back through reshapes that change nothing.
  ValueId same_tensor(ValueId id) {
    for (int n = tenant(id).maker; n >= 0 && program_.nodes[n].is(ops::kReshape); n = tenant(id).maker) {
      if (program_.type(program_.nodes[n].operands[0]) != program_.type(id)) break;
      id = program_.nodes[n].operands[0];
    }
    return id;
  }

  void admit(ValueId id) {
    if (!std::exchange(tenant(id).is_resident, true)) stage(id).in_use += tenant(id).bytes;
  }
  void release(ValueId id) {
    if (std::exchange(tenant(id).is_resident, false)) stage(id).in_use -= tenant(id).bytes;
  }
  void hold_host(ValueId id, bool holds) {
    if (std::exchange(tenant(id).holds_host, holds) == holds || states_[id].home >= 0) return;
    stage(id).on_host += (holds ? 1 : -1) * pinned_bytes(tenant(id).bytes);
    stage(id).host_peak = std::max(stage(id).host_peak, stage(id).on_host);
  }

  // After a node that needed it.
  void review(ValueId id) {
    Tenant& own = tenant(id);
    while (!own.uses.empty() && own.uses.back() <= now_) own.uses.pop_back();
    if (!own.uses.empty() || own.held_until > now_ + 1) return nominate(id);
    release(id);
    if (own.maker >= 0) hold_host(id, false);
  }

  // The next node that needs it, or -1. Once read, it is taken not to be needed again for the present one.
  int next_use(ValueId id) {
    const Tenant& own = tenant(id);
    for (const int use : own.uses | std::views::reverse) {
      if (use > now_ || states_[id].read_at != now_) return use;
    }
    return own.held_until > now_ ? std::min(own.held_until, count_) : -1;
  }

  double score(double seconds, int64_t bytes, int use) const {
    const double away = tenancy_.before[use] - tenancy_.before[now_] + 1e-12;
    return (seconds + 1e-9) / static_cast<double>(bytes) * (1 + kNear * tenancy_.before.back() / away);
  }

  // With a lower bound on its score, which is worked out in full only if it comes to the top.
  void nominate(ValueId id) {
    const Tenant& own = tenant(id);
    if (!own.is_resident || own.bytes == 0) return;
    const int use = next_use(id);
    const bool may_be_free = use < 0 || own.maker < 0 || cluster_.platform->offloads;
    stage(id).candidates.push(
        {may_be_free ? 0 : score(tenancy_.own_seconds(id), own.bytes, use), id, ++states_[id].nomination});
  }

  std::optional<Choice> choose(ValueId id) {
    const Tenant& own = tenant(id);
    const int use = next_use(id);
    // It was brought back only to make another.
    if (use < 0) return states_[id].restored_at == now_ ? std::optional(Choice{0}) : std::nullopt;
    if (use == now_ && now_ < count_) return std::nullopt;
    if (states_[id].home >= 0 && use == count_) return Choice{0, use, true};
    std::optional<Choice> best;
    // An input would lie on the host from the start.
    const int64_t taken = own.maker < 0 ? stage(id).host_peak : stage(id).on_host;
    const bool has_room = own.on_host >= 0 || taken + pinned_bytes(own.bytes) <= budget_.host;
    if (cluster_.platform->offloads && has_room && (now_ < count_ || !states_[id].is_viewed_by_output)) {
      const double trips = own.on_host >= 0                                 ? 1
                           : own.maker < 0 && program_.values[id].parameter ? kTripsOfAWeight
                                                                            : kTrips;
      best = {score(trips * transfer_seconds(own.bytes, cluster_), own.bytes, use), use, true};
    }
    if (std::optional<Chain> chain = own.on_host < 0 && use < count_ ? tenancy_.chain(id, use) : std::nullopt) {
      const double again = score(chain->seconds + own.burden, chain->gain, use);
      if (!best || again < best->score) best = {again, use, false, std::move(*chain)};
    }
    return best;
  }

  void offload(ValueId id) {
    Tenant& own = tenant(id);
    if (own.on_host >= 0) return;
    own.on_host = add_like(id, true);
    const Node& about =
        program_
            .nodes[own.maker >= 0 ? own.maker : std::clamp(own.last_use(), std::min(now_, count_ - 1), count_ - 1)];
    if (states_[id].home < 0)
      out_.savings.emplace_back(Saving::Kind::offloaded, about, own.bytes,
                                kTrips * transfer_seconds(own.bytes, cluster_));
    if (own.maker >= 0) {
      Node node =
          node_for(about, states_[id].home < 0 ? offload_ : write_back_, {states_[id].current}, {own.on_host});
      if (states_[id].home >= 0) node.operands.push_back(states_[id].home);
      nodes().push_back(std::move(node));
    } else {
      stage(id).host_peak += pinned_bytes(own.bytes);
      own.held_until = 0;
      offloaded_inputs_.emplace(id, own.on_host);
      if (const ValueId next = states_[id].successor; next >= 0 && tenant(next).on_host < 0)
        states_[next].home = own.on_host;
    }
    hold_host(id, true);
  }

  // Gives whether that is a new one.
  bool add_use(ValueId id, int use) {
    std::vector<int>& uses = tenant(id).uses;
    const auto place = std::ranges::lower_bound(uses, use, std::greater<>());
    if (place != uses.end() && *place == use) return false;
    uses.insert(place, use);
    due_[use].push_back(id);
    if (tenant(id).on_host >= 0) hold_host(id, true);
    return true;
  }

  // A tensor that has been given up may turn out not to be needed for another's sake. Its sources then wait for its
  // next use.
  void keep_sources(ValueId id, int use) {
    if (tenant(id).is_resident || tenant(id).on_host >= 0) return;
    for (const ValueId operand : program_.nodes[tenant(id).maker].operands) {
      if (add_use(tenancy_.owner(operand), use)) keep_sources(tenancy_.owner(operand), use);
    }
  }

  void give_up(ValueId id, const Choice& choice) {
    if (choice.offloads) offload(id);
    release(id);
    for (const ValueId source : choice.chain.sources) {
      add_use(source, choice.use);
      tenant(source).burden = std::max(tenant(source).burden, choice.chain.seconds + tenant(id).burden);
    }
    for (const ValueId source : choice.chain.revived) {
      admit(source);
      nominate(source);
    }
  }

  // The stage that decides whether a tensor of the stage `on` fits. Stage 0 stands for what every stage has.
  size_t fullest_of(size_t on) const {
    if (on > 0 || stages_.size() == 1) return on;
    return std::ranges::max_element(stages_.begin() + 1, stages_.end(), {}, &OfStage::in_use) - stages_.begin();
  }
  int64_t in_use_on(size_t s) const { return stages_[0].in_use + (s > 0 ? stages_[s].in_use : 0); }

  void make_room(size_t on, int64_t bytes) {
    while (in_use_on(fullest_of(on)) + bytes > budget_.device &&
           nodes().size() < kMostGrowth * program_.nodes.size() + 64) {
      const size_t s = fullest_of(on);
      std::priority_queue<Candidate>& own = stages_[s].candidates;
      std::priority_queue<Candidate>& shared = stages_[0].candidates;
      std::priority_queue<Candidate>& from =
          own.empty() || (!shared.empty() && own.top() < shared.top()) ? shared : own;
      if (from.empty()) break;
      const auto [known, id, nomination] = from.top();
      from.pop();
      // One that is pinned is nominated again afterwards.
      if (nomination != states_[id].nomination || !tenant(id).is_resident || states_[id].pins > 0) continue;
      const std::optional<Choice> choice = choose(id);
      if (!choice) continue;
      choice->score > 1.05 * known ? from.push({choice->score, id, nomination}) : give_up(id, *choice);
    }
    out_.peak_bytes = std::max(out_.peak_bytes, in_use_on(fullest_of(on)) + bytes);
  }

  // For a value whose buffer is resident.
  ValueId name_of(ValueId id) {
    const ValueId owner = tenancy_.owner(id);
    State& state = states_[id];
    if (owner == id || state.viewed == states_[owner].current) return state.current;
    Node view = program_.nodes[tenant(id).maker];
    view.operands[0] = name_of(view.operands[0]);
    view.results[0] = state.current = state.current < 0 ? id : add_like(id);
    state.viewed = states_[owner].current;
    nodes().push_back(std::move(view));
    return state.current;
  }

  void restore(ValueId id, const Node& reader) {
    Tenant& own = tenant(id);
    if (own.is_resident) return;
    if (own.on_host < 0) return emit(own.maker);
    make_room(states_[id].stage, own.bytes);
    nodes().push_back(node_for(reader, reload_, {own.on_host}, {states_[id].current = add_like(id)}));
    states_[id].restored_at = now_;
    due_[now_].push_back(id);
    admit(id);
  }

  void emit(int n) {
    const Node& source = program_.nodes[n];
    for (const ValueId id : source.operands) {
      restore(tenancy_.owner(id), source);
      ++states_[tenancy_.owner(id)].pins;
    }
    int64_t made = 0;
    for (const ValueId id : source.results) made += tenant(id).bytes;
    const ValueId first = source.results.empty() ? source.operands.at(0) : source.results[0];
    make_room(states_[first].stage,
              made - overwritten_by(n) + tenancy_.footprint.workspace[n] + tenancy_.footprint.allowance[n]);

    Node node = source;
    for (ValueId& id : node.operands) id = name_of(id);
    if (n != now_ && tenancy_.own_seconds(first) > 0) {
      node.may_fail = false;
      out_.savings.emplace_back(Saving::Kind::recomputed, source, made, tenancy_.own_seconds(first));
    }
    for (ValueId& result : node.results) {
      const ValueId id = std::exchange(result, n == now_ ? result : add_like(result));
      if (tenant(id).is_resident || tenant(id).on_host >= 0) continue;
      states_[id].current = result;
      if (n != now_) states_[id].restored_at = now_;
      due_[now_].push_back(id);
      admit(id);
      if (n != now_) nominate(id);
    }
    nodes().push_back(std::move(node));
    for (const ValueId operand : source.operands) {
      const ValueId id = tenancy_.owner(operand);
      tenant(id).has_been_read = true;
      states_[id].read_at = now_;
      if (--states_[id].pins == 0 && n != now_) nominate(id);
      if (n != now_) due_[now_].push_back(id);
    }
  }

  // The bytes of the operands whose memory the node's results take over.
  int64_t overwritten_by(int n) {
    const Node& node = program_.nodes[n];
    int64_t bytes = 0;
    int64_t made = 0;
    for (int i = 0; n == now_ && i < std::ssize(node.operands); ++i) {
      const Tenant& operand = tenant(node.operands[i]);
      const bool may =
          node.is(ops::kFused) ? node.scope.phase == Phase::update && operand.maker < 0 : node.call->writes(i);
      if (may && operand.last_use() == n && operand.held_until <= n) bytes += operand.bytes;
    }
    for (const ValueId id : node.results) made += tenant(id).bytes;
    return std::min(bytes, made);
  }

  void write_outputs() {
    const auto stays_on_host = [&](ValueId id) {
      return same_tensor(id) == tenancy_.owner(id) && tenant(tenancy_.owner(id)).on_host >= 0;
    };
    for (const ValueId id : program_.outputs) {
      const ValueId owner = tenancy_.owner(id);
      if (states_[owner].home >= 0 && tenant(owner).is_resident) offload(owner);
      if (stays_on_host(id) && !states_[owner].is_viewed_by_output) release(owner);
    }
    for (const ValueId id : program_.outputs) {
      if (stays_on_host(id)) continue;
      restore(tenancy_.owner(id), program_.nodes.back());
      if (states_[tenancy_.owner(id)].is_viewed_by_output) ++states_[tenancy_.owner(id)].pins;
    }
    for (ValueId& id : out_.program.outputs) {
      const ConstraintPtr& constraint = program_.values[id].constraint;
      id = stays_on_host(id) ? tenant(tenancy_.owner(id)).on_host : name_of(id);
      out_.program.values[id].constraint = constraint;
    }
  }

  // The nodes that read an input before it was chosen get it from the host too.
  void insert_first_reloads() {
    if (offloaded_inputs_.empty()) return;
    for (ValueId& id : out_.program.inputs) id = offloaded_inputs_.contains(id) ? offloaded_inputs_.at(id) : id;
    drop_unread_nodes(out_.program);
    for (Node& node : std::exchange(nodes(), {})) {
      for (const ValueId id : node.operands) {
        if (const auto entry = offloaded_inputs_.extract(id))
          nodes().push_back(node_for(node, reload_, {entry.mapped()}, {id}));
      }
      nodes().push_back(std::move(node));
    }
  }

  const CallPtr reload_ = std::make_shared<Call>(ops::unary(ops::kReload));
  const CallPtr offload_ = std::make_shared<Call>(ops::unary(ops::kOffload));
  const CallPtr write_back_ =
      std::make_shared<Call>(Call{ops::kOffload, {{"self", Operand{0}}, {"out", Operand{1}, 0}}});

  const Graph& program_;
  const Cluster& cluster_;
  const Budget budget_;
  Tenancy tenancy_;
  const int count_;
  std::vector<State> states_;
  std::vector<OfStage> stages_;
  // By node: the buffers to look at again after it.
  std::vector<std::vector<ValueId>> due_;
  std::map<ValueId, ValueId> offloaded_inputs_;
  Evicted out_;
  int now_ = 0;
};

}  // namespace

Evicted evict(const Graph& program, const std::vector<bool>& donated, const std::vector<ValueId>& successors,
              Budget budget, const Cluster& cluster) {
  return Evictor(program, donated, successors, budget, cluster).run();
}

}  // namespace plait
