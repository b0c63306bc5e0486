// The ops that can be fused, each written in the primitives of ir/formula.h.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "compiler/ops/op.h"
#include "ir/formula.h"

namespace plait {

// A formula that works by rows must hold several in the cache.
inline constexpr int64_t kMaxRowWidth = 1 << 17;

enum class FusionRole : uint8_t {
  // Worth fusing with any neighbour.
  computes,
  // Free by itself, so it is fused only between two ops that compute.
  views,
  // Its result has other leading dimensions, so nothing in the formula may read it.
  ends,
};

struct Fusible {
  FusionRole role;
  // The value whose leading dimensions the op walks.
  ValueId domain;
};

// For a node of a partitioned program.
std::optional<Fusible> fusible(const Graph& program, const Node& node);

class FormulaWriter {
 public:
  FormulaWriter(const Graph& program, ValueId domain);

  // The node is fusible, and has the domain's leading dimensions.
  void add(const Node& node);
  // Gives the formula, and the values that it loads.
  std::pair<Formula, std::vector<ValueId>> finish(const std::vector<ValueId>& results) &&;

  // The rest is for the table of ops. New terms have the width of the current op's domain.
  int term(Primitive op, int a, int b = -1, int c = -1);
  int constant(double value);
  // A tensor or a number among the current op's arguments.
  int argument(std::string_view name, double otherwise = 0);
  int operand(int index);
  // A term of another width.
  int term_of_width(const Width& width, Primitive op, int a, int b = -1, int c = -1);

 private:
  int append(Term term);
  int width_index(const Width& width);

  const Graph& program_;
  const Node* node_ = nullptr;
  Width width_;
  Formula formula_;
  std::vector<ValueId> loaded_;
  std::map<ValueId, int> terms_;
};

}  // namespace plait
