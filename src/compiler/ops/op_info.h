// All that the compiler knows of each op family. The passes name no ATen op.
#pragma once

#include <string>
#include <unordered_map>

#include "compiler/ops/body_writer.h"
#include "compiler/ops/rule.h"

namespace plait {

class Builder;
class Expr;

// Gives nothing for a use of the op that it does not cover, which then runs gathered.
using RuleMaker = std::function<std::optional<Rule>(const Op&)>;
// Gives one expression a result. Each is converted and reshaped to the result's type.
using Decomposition = std::function<std::vector<Expr>(const Op&, Builder&)>;

// How one node takes part in a fused op.
struct Fusible {
  enum class Role : uint8_t {
    // Each element comes from the same element of each operand.
    pointwise,
    // It reduces each row, or moves its columns.
    rows,
    // It sums over the rows, so nothing in the body may read its results.
    sums_rows,
    // It is free by itself, so each body that reads through it has a copy, and none stores it.
    view,
    // The same, and it reads no tensor.
    constant,
  };

  Role role = Role::pointwise;
  // The slot of the tensor whose rows it walks; -1 for its first result.
  int domain = -1;
  // The slots with one element for each row, and no dimension for columns.
  std::vector<int> per_row{};
  // The dtype that it computes in, if that is not its first result's.
  DType computes_in = DType::absent;
  // Whether it has no single kernel of its own, and so is worth a body even alone.
  bool even_alone = false;
  // An operand of which it needs only the type.
  int unread = -1;
};

struct FusionRule {
  // Gives nothing for a use of the op that `write` does not cover.
  std::function<std::optional<Fusible>(const Op&)> fusible;
  // Gives an element for each result. They are then rounded to the results' dtypes.
  std::function<std::vector<Element>(BodyWriter&, const Op&)> write;
};

// Each element of an operand is from `least` to `greatest`, or is the one that is ignored.
struct IndexBounds {
  int operand;
  int64_t least;
  int64_t greatest;
  // PyTorch's own words for any other element, for which {} stands, and whether it raises an IndexError.
  std::string message;
  bool is_index_error = true;
  std::optional<int64_t> ignored{};
};

struct OpInfo {
  RuleMaker rule;
  Decomposition decomposition;
  // Whether the decomposition of this use is made of ops that fuse.
  std::function<bool(const Op&)> fuses_decomposed;
  FusionRule fusion;
  // Names numbers that decide no shape and no rule. Those of pointwise ops are lifted without being named.
  std::vector<std::string> lifted;
  // On the device with the largest shards. An op without this is bound by memory.
  std::function<double(const Op&)> flops;
  // It reads no more of an operand than it gives.
  bool is_lookup = false;
  // Its result depends on no operand's elements.
  bool reads_only_types = false;
  // For such an op, its one value, unless that is an argument.
  std::optional<int64_t> fills_with;
  // Its kernels can give float32 results from 16-bit operands.
  bool widens_itself = false;
  // Whether this use changes only a small part of its first operand.
  std::function<bool(const Op&)> writes_few;
  std::function<std::vector<IndexBounds>(const Op&)> index_bounds;
};

// By op family (see `op_family`).
class OpTable {
 public:
  using Names = std::vector<std::string>;

  void add(const Names& families, const RuleMaker& rule, const Decomposition& decomposition = nullptr);
  template <typename Field>
  void set(const Names& families, Field OpInfo::* field, const std::type_identity_t<Field>& value) {
    for (const std::string& family : families) entries_[family].*field = value;
  }

  // An empty one for a family of which nothing is known.
  const OpInfo& operator[](std::string_view family) const;

 private:
  std::unordered_map<std::string, OpInfo> entries_;
};

const OpInfo& op_info(std::string_view family);

std::optional<Rule> rule_for(const Op& op);
// Whether the argument may change from run to run of one program.
bool is_lifted(std::string_view family, const std::string& argument, bool pointwise);
// Whether the node writes in place to so little of its first operand that its kernel can keep what was there. It
// may then overwrite an input before the step has committed.
bool can_be_undone(const Op& op);

// For a node of a partitioned program.
std::optional<Fusible> fusible(const Op& op);

}  // namespace plait
