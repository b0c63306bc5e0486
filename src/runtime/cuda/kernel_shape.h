// How the threads of a fused kernel cover a body's rows and columns.
//
// A block is `lines` rows of `lanes` threads. Each thread takes `chunks` vectors of `vector` neighbouring columns,
// which makes a tile of columns for the block. Without a reduction of rows, the tiles of a row may go to different
// blocks.
#pragma once

#include <span>

#include "ir/walk.h"

namespace plait::cuda {

struct KernelShape {
  enum class Rows : uint8_t {
    tiled,
    // One tile holds the row, and its values stay in registers from one reduction to the next.
    resident,
    // A longer row is read again for each reduction that depends on another.
    streamed,
  };

  Rows rows = Rows::tiled;
  int vector = 1;
  int chunks = 1;
  int lanes = 1;
  int lines = 1;
  int column_sums = 0;
  int totals = 0;
  // That a multiprocessor must have registers for. Without such a number, the compiler spills some to fit one more.
  int least_blocks = 1;
  // All that a kernel's text depends on, apart from the body's structure and the number of bodies.
  Key key;

  // `alignment` is the widest vector that the addresses and the slices' starts allow.
  KernelShape(const FusionBody& body, const Walk& walk, int alignment);

  int threads() const { return lanes * lines; }
  // Otherwise there is a block for each tile of each `lines` rows.
  bool has_few_blocks() const { return column_sums > 0 || totals > 0 || rows == Rows::streamed; }
  int tile() const { return lanes * vector * chunks; }
  // A row of partial sums has room for whole vectors of four.
  int padded_totals() const { return (totals + 3) / 4 * 4; }
};

inline constexpr int kWidestVector = 8;

// Whether the op takes neighbouring elements of its tensor, or whole pairs of random numbers.
bool is_dense(const FusionBody::Op& op, const Walk::Op& placed);
// Whether 32 bits are too few to count the rows.
bool has_many_rows(const Walk& walk);

}  // namespace plait::cuda
