// The body of a fused op: scalar ops on rows, in single assignment. The CPU interprets it, and CUDA prints it.
//
// All its ops have the same rows, and each has its own width along them. An op of width 1 broadcasts. Arithmetic is
// in float32 or int64, a bool is the real 0 or 1, and a `round` stands wherever eager PyTorch would have rounded,
// so the answer does not depend on what was fused. For a bfloat16 x of shape [4, 6, 8], x.float().square().sum(-1)
// is:
//
//   rows 4*6; load:bf16[[0],[1]] x 8; mul(0,0) x 8; row_sum(1); store:f32(2)[[0],[1]]
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/scalar_op.h"
#include "ir/type.h"
#include "sharding/sharding.h"

namespace plait {

// A last dimension.
struct Width {
  int64_t size = 1;
  Tiling tiling{};

  bool operator==(const Width&) const = default;
};

// For each dimension of a tensor but the one that is its columns: the row dimensions of the body that make it,
// major first. The tensor broadcasts along the others. So reshapes and permutations of rows need no op.
using RowMap = std::vector<Shape>;

struct FusionBody {
  struct Op {
    ScalarOp code;
    // Earlier ops.
    std::array<int, 3> inputs{-1, -1, -1};
    // A sum over rows has its input's.
    Width width{};
    // Whether its value is an int64, and not a float32.
    bool is_integer = false;
    // The host works it out once a launch, in float64 or int64.
    bool is_number = false;
    // What is loaded, stored or rounded to. For a scalar, a dtype that must be able to hold it.
    DType dtype = DType::absent;
    RowMap rows{};
    // Which of the program's lifted scalars, or the constant.
    int scalar = 0;
    double value = 0;

    bool operator==(const Op&) const = default;
  };

  std::vector<SubDim> rows;
  // The loads take the node's operands in turn, and the results its results.
  std::vector<Op> ops;

  size_t operand_count() const;
  size_t result_count() const;
  // Whether any op cares where a row ends. If none does, the dimensions may be walked in any order.
  bool by_rows() const;
  // Equal for bodies that one kernel can run, whatever their numbers of rows and their scalars.
  Key structure() const;

  bool operator==(const FusionBody&) const = default;
};

// Several bodies of one structure are one launch. Each takes the next operands and results.
using FusionBodies = std::vector<FusionBody>;

const char* to_string(ScalarOp op);

}  // namespace plait
