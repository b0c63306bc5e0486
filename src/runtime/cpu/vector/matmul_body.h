// The matmul. The right operand is first copied into panels, each two vectors wide, so that a tile of six
// rows of the result stays in registers while it reads one panel from end to end.
#pragma once

#include "runtime/cpu/vector/loops_body.h"
#include "runtime/cpu/vector/matrices.h"

namespace plait::CPU_CAPABILITY {

inline constexpr int64_t kPanel = 2 * kLanes;
inline constexpr int kTileRows = 6;

// Not std::min, whose one copy in the library might be built for this instruction set.
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

inline Matrix transposed(const Matrix& m) { return {m.data, m.columns, m.rows, m.column_step, m.row_step}; }

// At most that many rows and columns.
inline Matrix block(const Matrix& m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {m.data + row * m.row_step + column * m.column_step, least(rows, m.rows - row),
          least(columns, m.columns - column), m.row_step, m.column_step};
}

inline Matrix rows_of(const Matrix& m, int64_t row, int64_t rows) { return block(m, row, rows, 0, m.columns); }

struct Panels {
  const float* data;
  int64_t rows;
};

inline int64_t packed_size(int64_t rows, int64_t columns) { return rows * rounded_up(columns, kPanel); }

// A square of one vector's width.
[[gnu::always_inline]] inline void transpose(const float* from, int64_t from_step, float* to, int64_t to_step) {
#ifdef CPU_CAPABILITY_AVX512
  // Four riffles of the upper rows with the lower ones. ATen's is a call, with loops for any size.
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512 rows[5][kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[0][i] = _mm512_loadu_ps(from + i * from_step);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      rows[round + 1][i] =
          _mm512_permutex2var_ps(rows[round][i / 2], i % 2 == 0 ? low : high, rows[round][i / 2 + 8]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) _mm512_storeu_ps(to + i * to_step, rows[4][i]);
#else
  at::vec::transpose_mxn<float, kLanes, kLanes>(from, from_step, to, to_step);
#endif
}

inline Panels pack(const Matrix& m, float* room) {
  const int64_t whole = m.column_step == 1 || m.row_step == 1 ? m.columns / kPanel * kPanel : 0;
  const int64_t rows = m.column_step == 1 ? m.rows : m.rows / kLanes * kLanes;
  if (m.column_step == 1) {
    for (int64_t r = 0; r < rows; ++r) {
      const float* row = m.data + r * m.row_step;
      for (int64_t c = 0; c < whole; c += kLanes) {
        if (c % 16 == 0) __builtin_prefetch(row + 4 * m.row_step + c);
        Vec::loadu(row + c).store(room + c / kPanel * kPanel * m.rows + r * kPanel + c % kPanel);
      }
    }
  } else {
    for (int64_t c = 0; c < whole; c += kLanes) {
      const float* columns = m.data + c * m.column_step;
      float* out = room + c / kPanel * kPanel * m.rows + c % kPanel;
      for (int64_t r = 0; r < rows; r += kLanes) {
        // Each line of the next columns, once.
        for (int64_t i = r / 2 % 8; i < r / 2 % 8 + kLanes * kLanes / 16; ++i)
          __builtin_prefetch(columns + (kLanes + i) * m.column_step + r);
        transpose(columns + r, m.column_step, out + r * kPanel, kPanel);
      }
    }
  }
  for (int64_t c = rows < m.rows ? 0 : whole; c < rounded_up(m.columns, kPanel); ++c) {
    float* out = room + c / kPanel * kPanel * m.rows + c % kPanel;
    for (int64_t r = c < whole ? rows : 0; r < m.rows; ++r)
      out[r * kPanel] = c < m.columns ? m.data[r * m.row_step + c * m.column_step] : 0;
  }
  return {room, m.rows};
}

// The rows of a tile. Unlike an array, this stays in registers.
template <int rows>
struct Sums {
  Vec left{0};
  Vec right{0};
  Sums<rows - 1> below;

  [[gnu::always_inline]] void add(const float* column, int64_t down, Vec of_left, Vec of_right) {
    const Vec factor(*column);
    left = at::vec::fmadd(factor, of_left, left);
    right = at::vec::fmadd(factor, of_right, right);
    if constexpr (rows > 1) below.add(column + down, down, of_left, of_right);
  }

  [[gnu::always_inline]] void store(float* row, int64_t down, bool adds) const {
    (adds ? left + Vec::loadu(row) : left).store(row);
    (adds ? right + Vec::loadu(row + kLanes) : right).store(row + kLanes);
    if constexpr (rows > 1) below.store(row + down, down, adds);
  }
};

template <>
struct Sums<0> {};

// `row_step` and `column_step` are those of `a`, or 0 where they are not known in advance.
template <int rows, int row_step, int column_step>
[[gnu::flatten]] void tile(const Matrix& a, const float* panel, const Matrix& c, bool adds) {
  const int64_t down = row_step != 0 ? row_step : a.row_step;
  const int64_t across = column_step != 0 ? column_step : a.column_step;
  for (int r = 0; r < rows; ++r) {
    __builtin_prefetch(c.data + r * c.row_step, 1);
    __builtin_prefetch(c.data + r * c.row_step + kPanel - 1, 1);
  }
  Sums<rows> sums;
  const float* column = a.data;
#pragma GCC unroll 4
  for (int64_t k = a.columns; k > 0; --k, column += across, panel += kPanel)
    sums.add(column, down, Vec::loadu(panel), Vec::loadu(panel + kLanes));
  float edge[rows * kPanel];
  const bool fits = c.columns == kPanel;
  sums.store(fits ? c.data : edge, fits ? c.row_step : kPanel, adds && fits);
  for (int r = 0; r < rows && !fits; ++r) {
    float* row = c.data + r * c.row_step;
    for (int64_t j = 0; j < c.columns; ++j) row[j] = (adds ? row[j] : 0) + edge[r * kPanel + j];
  }
}

// `a` has at most six rows, and may have fewer columns than `b` has rows. `c` may have fewer columns than `b`.
inline void multiply_strip(const Matrix& a, Panels b, const Matrix& c, bool adds) {
  static constexpr decltype(&tile<1, 0, 0>) kAny[] = {tile<1, 0, 0>, tile<2, 0, 0>, tile<3, 0, 0>,
                                                      tile<4, 0, 0>, tile<5, 0, 0>, tile<6, 0, 0>};
  auto* run = kAny[a.rows - 1];
  if (a.rows == kTileRows && a.column_step == 1) run = tile<kTileRows, 0, 1>;
  if (a.rows == kTileRows && a.row_step == 1) run = tile<kTileRows, 1, 0>;
  for (int64_t column = 0; column < c.columns; column += kPanel)
    run(a, b.data + column * b.rows, block(c, 0, kTileRows, column, kPanel), adds);
}

inline void multiply_packed(const Matrix& a, Panels b, const Matrix& c, bool adds) {
  for (int64_t row = 0; row < a.rows; row += kTileRows)
    multiply_strip(rows_of(a, row, kTileRows), b, rows_of(c, row, kTileRows), adds);
}

// Copies a matrix whose columns are contiguous into strips of six rows, each of which then lies in one run.
inline void pack_strips(const Matrix& a, float* room) {
  const int64_t whole = a.rows / kTileRows * kTileRows;
  for (int64_t k = 0; k < a.columns; k += 8) {
    const float* columns = a.data + k * a.column_step;
    const int64_t count = least(8, a.columns - k);
    for (int64_t r = 0; r < whole; r += kTileRows) {
      float* out = room + r * a.columns + k * kTileRows;
#pragma GCC unroll 8
      for (int64_t i = 0; i < count; ++i)
        __builtin_memcpy(out + i * kTileRows, columns + i * a.column_step + r, kTileRows * sizeof(float));
    }
  }
  for (int64_t k = 0; k < a.columns; ++k) {
    for (int64_t r = whole; r < a.rows; ++r)
      room[whole * a.columns + k * kTileRows + r - whole] = a.data[k * a.column_step + r];
  }
}

inline void multiply(Matrix a, Matrix b, Matrix c, bool adds, Scratch scratch) {
  // A block of panels takes half of a second-level cache of 512 KiB.
  constexpr int64_t kDepth = 256;
  constexpr int64_t kColumns = 256;
  constexpr int64_t kRows = 1026;
  // Columns that lie far apart would take a line of the cache each.
  const bool packs_a = a.row_step == 1 && a.column_step > 64 && a.columns * a.column_step > 1 << 14;
  float* const panels = scratch(kDepth * (kColumns + (packs_a ? kRows : 0)));
  float* const strips = panels + kDepth * kColumns;
  for (int64_t row = 0; row < c.rows; row += kRows) {
    for (int64_t k = 0; k < a.columns; k += kDepth) {
      const Matrix left = block(a, row, kRows, k, kDepth);
      if (packs_a) pack_strips(left, strips);
      for (int64_t column = 0; column < c.columns; column += kColumns) {
        const Panels right = pack(block(b, k, kDepth, column, kColumns), panels);
        for (int64_t r = 0; r < left.rows; r += kTileRows) {
          Matrix strip = rows_of(left, r, kTileRows);
          if (packs_a) strip = {strips + r * left.columns, strip.rows, strip.columns, 1, kTileRows};
          // The start of the next strip's rows; the processor goes on from there by itself.
          for (int64_t i = 0; i < 24 && left.column_step == 1; ++i)
            __builtin_prefetch(strip.data + (kTileRows + i / 4) * strip.row_step + i % 4 * 16);
          multiply_strip(strip, right, block(c, row + r, strip.rows, column, kColumns), adds || k > 0);
        }
      }
    }
  }
}

}  // namespace plait::CPU_CAPABILITY
