// A rule says which dimensions of an op's tensors are the same, in the manner of einsum.
//
// For mm, "mk,kn->mn" has the factors m, k and n. Splitting m splits the rows of the first operand and of the
// result. Splitting k leaves a partial sum, because the result lacks k. A dimension may be several factors, as
// in a reshape; one with no factor cannot be split. The passes read nothing else about an op.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ops/op.h"

namespace plait {

enum class Split : uint8_t {
  // The op's own kernel is right on shards. Results without the factor have a partial reduction.
  free,
  // The same, with a kernel that knows where its shard starts, and so needs the shard to be one range.
  by_offset,
  // The op must first be rewritten as simpler ones.
  by_decomposing,
  // The devices must talk within the op, so it becomes several nodes after partitioning. Shards are single ranges.
  by_lowering,
  never,
};

struct Factor {
  int64_t size;
  Split split;
  // Indices pick from it. A result that lacks it has each element from one device, and -0 from the others, so that
  // partial sum is exact in any dtype.
  bool is_indexed = false;
};

// The factors of one dimension, major first.
using DimFactors = std::vector<int>;

// An argument that repeats sizes of the op's tensors, and so must give each device its own.
struct SizeArgument {
  std::string name;
  std::vector<DimFactors> dims;
  Shape sizes;
};

struct Rule {
  std::vector<Factor> factors;
  // By slot and dimension.
  std::vector<std::vector<DimFactors>> dims;
  std::vector<SizeArgument> size_arguments;
  Reduction reduction = Reduction::sum;
  // Given operands that all have one partial sum, the result has it too.
  bool linear = false;
  // The op checks its data, such as indices.
  bool may_fail = false;
  // For a lookup and its gradient: the slots of the table, and of the rows that are picked from it.
  int table = -1;
  int rows = -1;
  // For `Split::by_lowering`: appends what stands for the node to a partitioned program.
  void (*lower)(Graph& program, const Node& node) = nullptr;

  // Starts with nothing that can be split.
  explicit Rule(const Op& op);

  // Gives the sites that exist one factor, provided that their sizes agree.
  void tie(const std::vector<Site>& sites, Split split = Split::free);
  // The same, leaving out sites of size 1 that are broadcast.
  void tie_broadcast(std::vector<Site> sites, Split split = Split::free);
  // The same for a dimension that indices pick from, which splits by offset.
  void tie_indexed(const std::vector<Site>& sites);
  // Appends a factor of this size to each site. The factors of a site must end up making its size.
  int tie_part(const std::vector<Site>& sites, int64_t size, Split split = Split::free);
  // The argument holds the sizes of these sites.
  void localize(const std::string& name, const std::vector<Site>& sites);
  void localize(const std::string& name, const Slot& tensor);

  // What a tensor's sharding says about the factors of one of its dimensions.
  std::vector<Tiling> factor_tilings(const DimFactors& dim, const Tiling& tiling) const;
  Sharding sharding_of(const std::vector<DimFactors>& tensor, const std::vector<Tiling>& tilings) const;
  bool has_factor(int slot, int factor) const;
};

// The same dimension of each tensor.
std::vector<Site> sites_at(const std::vector<Slot>& tensors, int64_t dim);

std::vector<Site> operator+(std::vector<Site> sites, const std::vector<Site>& more);

}  // namespace plait
