#include "compiler/lower/fuse.h"

#include <algorithm>

#include "compiler/lower/formulas.h"
#include "ir/ops.h"

namespace plait {
namespace {

// Bounds the time to compile a long unrolled loop, and the operands that are streamed at once.
constexpr size_t kMaxChainLength = 48;

// A chain keeps its operands alive while it waits. Summed gradients must not wait for the next microbatch's.
constexpr int kMaxKernelsWaitedFor = 8;

class Fuser {
 public:
  explicit Fuser(const Graph& program)
      : program_(program),
        users_(users_of(program)),
        is_output_(output_flags(program)),
        chain_of_(program.values.size(), -1) {
    for (const Node& node : program.nodes) {
      const bool is_kernel = !fusible_.emplace_back(fusible(program, node)) &&
                             node.call->op.starts_with("aten::") && !node.call->pointwise;
      kernels_before_.push_back(kernels_before_.back() + (is_kernel ? 1 : 0));
    }
  }

  std::vector<Node> run() {
    for (int n = 0; n < std::ssize(program_.nodes); ++n) visit(n);
    for (int chain = 0; chain < std::ssize(chains_); ++chain) emit(chain);
    return std::move(out_);
  }

 private:
  const Node& node(int n) const { return program_.nodes[n]; }
  ValueId domain(int n) const { return fusible_[n].value_or(Fusible{}).domain; }
  bool has_role(int n, FusionRole role) const {
    const std::optional<Fusible>& about = fusible_[n];
    return about && about->role == role;
  }

  // Whether node `user` can read node `member`'s result within one formula.
  bool can_follow(int member, int user) const {
    if (!fusible_[user] || has_role(member, FusionRole::ends)) return false;
    const Value& a = program_.values[domain(member)];
    const Value& b = program_.values[domain(user)];
    const auto [narrow, wide] = std::minmax(a.type.shape.back(), b.type.shape.back());
    return stage_of(program_, node(member)) == stage_of(program_, node(user)) &&
           (narrow == wide || wide <= kMaxRowWidth) && a.type.rank() == b.type.rank() &&
           std::equal(a.type.shape.begin(), a.type.shape.end() - 1, b.type.shape.begin()) &&
           std::equal(a.sharding.dims.begin(), a.sharding.dims.end() - 1, b.sharding.dims.begin());
  }

  // A view is fused only where that spares a tensor.
  bool joins(int n) const {
    if (!has_role(n, FusionRole::views)) return fusible_[n].has_value();
    const ValueId result = node(n).results[0];
    return chain_of_[node(n).operands[0]] >= 0 && !is_output_[result] &&
           std::ranges::all_of(users_[result], [&](int user) { return can_follow(n, user); });
  }

  void visit(int n) {
    const bool fuses = joins(n);
    for (const ValueId operand : node(n).operands) {
      const int chain = chain_of_[operand];
      if (chain < 0) continue;
      const int producer = *std::ranges::find(chains_[chain], operand, [&](int m) { return node(m).results[0]; });
      if (!fuses || !can_follow(producer, n) || chains_[chain].size() >= kMaxChainLength) emit(chain);
    }
    if (!fuses) {
      out_.push_back(node(n));
      return;
    }
    std::vector<int> members{n};
    for (const ValueId operand : node(n).operands) {
      if (chain_of_[operand] < 0) continue;
      const std::vector<int> taken = std::exchange(chains_[chain_of_[operand]], {});
      members.insert(members.end(), taken.begin(), taken.end());
    }
    std::ranges::sort(members);
    const auto chain = static_cast<int>(chains_.size());
    for (const int member : members) chain_of_[node(member).results[0]] = chain;
    chains_.push_back(std::move(members));
    // Waiting keeps the operands alive, so it must be for something.
    if (!next_user_may_join(chain, n)) emit(chain);
  }

  bool next_user_may_join(int chain, int after) const {
    std::pair<int, bool> next{std::ssize(program_.nodes), false};
    for (const int member : chains_[chain]) {
      const std::vector<int>& users = users_[node(member).results[0]];
      const auto user = std::ranges::upper_bound(users, after);
      if (user != users.end()) next = std::min(next, {*user, can_follow(member, *user)});
    }
    return next.second && kernels_before_[next.first] - kernels_before_[after] <= kMaxKernelsWaitedFor;
  }

  void emit(int chain) {
    const std::vector<int> members = std::exchange(chains_[chain], {});
    for (const int member : members) chain_of_[node(member).results[0]] = -1;
    if (members.size() == 1) out_.push_back(node(members[0]));
    if (members.size() <= 1) return;

    const Node& first = node(members[0]);
    Node fused{nullptr, {}, {}, 0, first.origin, first.location};
    FormulaWriter writer(program_, domain(members[0]));
    for (const int member : members) {
      writer.add(node(member));
      fused.updates_parameter |= node(member).updates_parameter;
      const ValueId result = node(member).results[0];
      const auto is_outside = [&](int user) { return !std::ranges::binary_search(members, user); };
      if (is_output_[result] || std::ranges::any_of(users_[result], is_outside)) fused.results.push_back(result);
    }
    auto [formula, loaded] = std::move(writer).finish(fused.results);
    Operands inputs;
    for (int i = 0; i < std::ssize(loaded); ++i) inputs.push_back({i});
    fused.operands = std::move(loaded);
    fused.call = std::make_shared<Call>(
        Call{ops::kFused, {{"inputs", inputs}, {"formula", std::make_shared<const Formula>(std::move(formula))}}});
    out_.push_back(std::move(fused));
  }

  const Graph& program_;
  const std::vector<std::vector<int>> users_;
  std::vector<bool> is_output_;
  std::vector<std::optional<Fusible>> fusible_;
  // By node: the earlier ones that do more than pointwise work.
  std::vector<int> kernels_before_{0};
  // The nodes that are held back, in order. No chain reads the result of another.
  std::vector<std::vector<int>> chains_;
  // By value; -1 if it is not held back.
  std::vector<int> chain_of_;
  std::vector<Node> out_;
};

}  // namespace

Graph fuse(Graph program) {
  program.nodes = Fuser(program).run();
  return program;
}

}  // namespace plait
