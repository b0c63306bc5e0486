// Runs a formula block by block. A block is a few rows, so that its terms stay in the first-level cache and each
// operand and result crosses the memory bus once.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "ir/ops.h"
#include "runtime/cpu/vector/loops.h"
#include "runtime/cpu/vector/matrices.h"
#include "runtime/kernel.h"

namespace plait {
namespace {

constexpr int64_t kBlockElements = 1024;
// Below this many blocks, a second thread costs more than it saves.
constexpr int64_t kBlocksPerThread = 32;
// A float sum over more rows than this loses digits, so it then moves into a double.
constexpr int64_t kRowsPerFlush = 64;

using Dims = c10::SmallVector<int64_t, 6>;

bool is_sum_over_rows(const Term& term) { return term.op == Primitive::column_sum || term.op == Primitive::total; }

// What does not depend on the shards.
struct Schedule {
  struct Place {
    Loop loop = nullptr;
    // One of the two, or neither for a load or a number.
    int scratch = -1;
    int result = -1;
    int last_read = -1;
  };

  std::shared_ptr<const Formula> formula;
  std::vector<Place> places;
  std::vector<int> computed;
  int scratch_count = 0;

  explicit Schedule(std::shared_ptr<const Formula> of) : formula(std::move(of)), places(formula->terms.size()) {
    const std::vector<Term>& terms = formula->terms;
    for (int r = 0; r < std::ssize(formula->results); ++r) places[formula->results[r]].result = r;
    for (int t = 0; t < std::ssize(terms); ++t) {
      for (const int input : terms[t].inputs) {
        if (input >= 0) places[input].last_read = t;
      }
    }
    std::vector<int> free;
    for (int t = 0; t < std::ssize(terms); ++t) {
      const Term& term = terms[t];
      if (term.op >= Primitive::load) continue;
      computed.push_back(t);
      const bool moves = term.op >= Primitive::slice;
      places[t].loop = loop_for(moves ? Primitive::copy : std::min(term.op, Primitive::column_sum));
      if (is_sum_over_rows(term) || (places[t].result < 0 && free.empty())) {
        places[t].scratch = scratch_count++;
      } else if (places[t].result < 0) {
        places[t].scratch = free.back();
        free.pop_back();
      }
      for (const int input : term.inputs) {
        const bool dies = input >= 0 && places[input].last_read == t && places[input].scratch >= 0;
        if (dies && std::ranges::count(free, places[input].scratch) == 0) free.push_back(places[input].scratch);
      }
    }
  }
};

// One call. It walks `outer_` dimensions, then rows, then columns.
class Pass {
 public:
  Pass(const Schedule& schedule, Frame& frame)
      : schedule_(schedule), formula_(*schedule.formula), frame_(frame), streams_(formula_.terms.size()) {
    for (const Width& width : formula_.widths)
      widths_.push_back(local_size(width.tiling, width.size, frame.device));
    for (size_t d = 0; d < formula_.leading.size(); ++d) {
      shape_.push_back(local_size(formula_.leading_sharding.dims[d], formula_.leading[d], frame.device));
    }
    shape_.push_back(formula_.by_rows ? std::ranges::max(widths_) : width_of(schedule.computed[0]));
    choose_order();
    bind_inputs();
    bind_results();
    merge_dims();
  }

  void run() {
    const int64_t columns = sizes_.back();
    const int64_t rows = sizes_[sizes_.size() - 2];
    block_columns_ = formula_.by_rows ? columns : std::min(columns, kBlockElements);
    block_rows_ = std::clamp<int64_t>(kBlockElements / block_columns_, 1, rows);
    int64_t blocks = ceil_div(columns, block_columns_) * ceil_div(rows, block_rows_);
    for (size_t d = 0; d + 2 < sizes_.size(); ++d) blocks *= sizes_[d];

    // Each part keeps its own sums, so the result does not depend on which thread ends first.
    const int64_t parts = std::clamp<int64_t>(blocks / kBlocksPerThread, 1, at::get_num_threads());
    const auto sum_count = std::ranges::count_if(formula_.terms, is_sum_over_rows);
    std::vector<double> sums(parts * sum_count * block_columns_);
    const auto run_parts = [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        run_blocks(blocks * part / parts, blocks * (part + 1) / parts,
                   sums.data() + part * sum_count * block_columns_);
      }
    };
    parts == 1 ? run_parts(0, 1) : at::parallel_for(0, parts, 1, run_parts);
    if (sum_count > 0) write_sums(sums, parts);
  }

 private:
  // A term that lies in a tensor, or a number.
  struct Stream {
    float* data = nullptr;
    Dims strides;
    float number = 0;
  };

  int64_t width_of(int term) const { return widths_[formula_.terms[term].width]; }
  int64_t rank() const { return std::ssize(shape_); }

  int64_t stride_of(const at::Tensor& tensor, int64_t dim) const {
    const int64_t own = dim - (rank() - tensor.dim());
    return own < 0 || tensor.sizes()[own] == 1 ? 0 : tensor.strides()[own];
  }

  // Memory is walked, and results are laid out, in the order of the largest operand.
  void choose_order() {
    order_.resize(rank());
    std::iota(order_.begin(), order_.end(), 0);
    if (frame_.operands.empty()) return;
    const at::Tensor& largest = *std::ranges::max_element(frame_.operands, {}, &at::Tensor::numel);
    const auto repeats = [&](int64_t d) { return shape_[d] > 1 && stride_of(largest, d) == 0; };
    if (largest.is_contiguous() || std::ranges::any_of(order_, repeats)) return;
    std::stable_sort(order_.begin(), order_.end() - (formula_.by_rows ? 1 : 0), [&](int64_t a, int64_t b) {
      return std::pair{shape_[a] == 1, stride_of(largest, a)} > std::pair{shape_[b] == 1, stride_of(largest, b)};
    });
  }

  at::Tensor new_tensor(c10::IntArrayRef sizes) const {
    Shape strides(sizes.size(), 1);
    int64_t stride = 1;
    for (auto d = order_.rbegin(); d != order_.rend(); ++d) {
      const int64_t own = *d - (rank() - std::ssize(sizes));
      if (own >= 0) strides[own] = std::exchange(stride, stride * sizes[own]);
    }
    return at::detail::empty_strided_cpu(sizes, strides, at::kFloat);
  }

  // The loops need a row's elements side by side.
  bool has_dense_rows(const at::Tensor& tensor) const {
    const auto inner =
        std::find_if(order_.rbegin(), order_.rend(), [&](int64_t d) { return formula_.by_rows || shape_[d] > 1; });
    return inner == order_.rend() || stride_of(tensor, *inner) <= 1;
  }

  void bind(int term, const at::Tensor& tensor) {
    streams_[term].data = static_cast<float*>(tensor.data_ptr());
    for (const int64_t d : order_) streams_[term].strides.push_back(stride_of(tensor, d));
  }

  void bind_inputs() {
    for (int t = 0; t < std::ssize(formula_.terms); ++t) {
      const Term& term = formula_.terms[t];
      if (term.op == Primitive::load) {
        at::Tensor& operand = frame_.operands[term.index];
        if (!has_dense_rows(operand)) operand = new_tensor(operand.sizes()).copy_(operand);
        bind(t, operand);
      } else if (term.op == Primitive::scalar) {
        const c10::IValue& given = frame_.scalars[term.index];
        streams_[t].number =
            static_cast<float>(given.isTensor() ? given.toTensor().item().toDouble() : given.toScalar().toDouble());
      } else {
        streams_[t].number = static_cast<float>(term.value);
      }
    }
  }

  // A result takes over an operand that nothing will read again.
  at::Tensor buffer_for(int term, const Shape& sizes) {
    for (int t = 0; t < term; ++t) {
      if (formula_.terms[t].op != Primitive::load) continue;
      const int last_read = schedule_.places[t].last_read;
      if (last_read > term || (last_read == term && formula_.terms[term].op >= Primitive::row_sum)) continue;
      const at::Tensor& operand = frame_.operands[formula_.terms[t].index];
      if (operand.sizes().equals(sizes) && is_own(operand)) return operand;
    }
    return new_tensor(sizes);
  }

  void bind_results() {
    for (int r = 0; r < std::ssize(formula_.results); ++r) {
      const int term = formula_.results[r];
      if (!is_sum_over_rows(formula_.terms[term]))
        bind(term, frame_.results[r] = buffer_for(term, frame_.result_shapes[r]));
    }
  }

  // Leaves at least two dimensions.
  void merge_dims() {
    for (int64_t d = 0; d < rank(); ++d) {
      const int64_t size = shape_[order_[d]];
      const bool is_row = formula_.by_rows && d == rank() - 1;
      if (size == 1 && !is_row) continue;
      const bool merges = !sizes_.empty() && !is_row && std::ranges::all_of(streams_, [&](const Stream& stream) {
        return stream.data == nullptr || stream.strides[sizes_.size() - 1] == stream.strides[d] * size;
      });
      merges ? static_cast<void>(sizes_.back() *= size) : sizes_.push_back(size);
      for (Stream& stream : streams_) {
        if (stream.data != nullptr) stream.strides[sizes_.size() - 1] = stream.strides[d];
      }
    }
    const size_t kept = sizes_.size();
    const size_t missing = kept < 2 ? 2 - kept : 0;
    sizes_.insert(sizes_.begin(), missing, 1);
    for (Stream& stream : streams_) {
      if (stream.data == nullptr) continue;
      stream.strides.resize(kept);
      stream.strides.insert(stream.strides.begin(), missing, 0);
    }
  }

  void run_blocks(int64_t first, int64_t last, double* sums) {
    const int64_t capacity = ceil_div(block_rows_ * block_columns_, 16) * 16;
    float* const scratch = this_threads_scratch(capacity * schedule_.scratch_count);

    const size_t dims = sizes_.size();
    c10::SmallVector<Rows, 48> terms(streams_.size());
    c10::SmallVector<int, 16> streamed;
    for (int t = 0; t < std::ssize(terms); ++t) {
      Stream& stream = streams_[t];
      const int place = schedule_.places[t].scratch;
      const int64_t width = formula_.by_rows ? width_of(t) : block_columns_;
      if (stream.data != nullptr) {
        terms[t] = {nullptr, stream.strides[dims - 2], stream.strides[dims - 1] == 0};
        streamed.push_back(t);
      } else {
        terms[t] = place < 0 ? Rows{&stream.number, 0, true} : Rows{scratch + place * capacity, width, width == 1};
      }
      if (is_sum_over_rows(formula_.terms[t])) std::fill_n(terms[t].data, block_columns_, 0.0F);
    }

    Dims steps(dims, 1);
    steps[dims - 2] = block_rows_;
    steps[dims - 1] = block_columns_;
    Dims at(dims);
    for (int64_t d = static_cast<int64_t>(dims) - 1, rest = first; d >= 0; --d) {
      const int64_t count = ceil_div(sizes_[d], steps[d]);
      at[d] = rest % count * steps[d];
      rest /= count;
    }
    for (int64_t block = first, unflushed = 0; block < last; ++block) {
      for (const int t : streamed)
        terms[t].data =
            streams_[t].data + std::inner_product(at.begin(), at.end(), streams_[t].strides.begin(), int64_t{0});
      const int64_t rows = std::min(block_rows_, sizes_[dims - 2] - at[dims - 2]);
      const int64_t columns = std::min(block_columns_, sizes_[dims - 1] - at[dims - 1]);
      for (const int t : schedule_.computed) compute(t, terms.data(), rows, columns);
      unflushed += rows;
      if (unflushed >= kRowsPerFlush || block + 1 == last) {
        flush_sums(terms.data(), sums);
        unflushed = 0;
      }
      for (size_t d = dims; d-- > 0; at[d] = 0) {
        at[d] += steps[d];
        if (at[d] < sizes_[d]) break;
      }
    }
  }

  void compute(int t, const Rows* terms, int64_t rows, int64_t block_columns) const {
    const Term& term = formula_.terms[t];
    const Loop loop = schedule_.places[t].loop;
    const auto [a, b, c] = term.inputs;
    const bool reduces_rows = term.op == Primitive::row_sum || term.op == Primitive::row_max;
    const int64_t columns = formula_.by_rows ? width_of(reduces_rows ? a : t) : block_columns;
    std::array<Rows, 3> inputs{terms[a], terms[std::max(b, 0)], terms[std::max(c, 0)]};
    Rows out = terms[t];
    if (term.op < Primitive::slice) {
      // Terms of one column, such as a row's statistics, are then vectorised across the rows.
      for (Rows& input : inputs) input.repeats &= columns > 1 || input.stride == 0;
      loop(out, inputs.data(), rows, columns);
    } else if (term.op == Primitive::slice) {
      if (!inputs[0].repeats) inputs[0].data += static_cast<int64_t>(*inputs[1].data);
      loop(out, inputs.data(), rows, columns);
    } else {
      loop(out, inputs.data(), rows, width_of(a));
      out.data += term.op == Primitive::join ? width_of(a) : static_cast<int64_t>(*inputs[2].data);
      loop(out, &inputs[1], rows, width_of(b));
    }
  }

  void flush_sums(const Rows* terms, double* sums) const {
    for (const int t : schedule_.computed) {
      if (!is_sum_over_rows(formula_.terms[t])) continue;
      for (int64_t c = 0; c < block_columns_; ++c) *sums++ += std::exchange(terms[t].data[c], 0.0F);
    }
  }

  void write_sums(const std::vector<double>& sums, int64_t parts) {
    const double* own = sums.data();
    for (const int t : schedule_.computed) {
      if (!is_sum_over_rows(formula_.terms[t])) continue;
      const int r = schedule_.places[t].result;
      const at::Tensor& result = frame_.results[r] = frame_.new_result(r);
      std::vector<double> totals(result.numel());
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t c = 0; c < block_columns_; ++c)
          totals[c % totals.size()] += own[part * std::ssize(sums) / parts + c];
      }
      std::ranges::copy(totals, result.mutable_data_ptr<float>());
      own += block_columns_;
    }
  }

  const Schedule& schedule_;
  const Formula& formula_;
  Frame& frame_;
  Dims widths_;
  // The leading dimensions and the widest row; the order in which they are walked; their sizes once merged.
  Dims shape_;
  Dims order_;
  Dims sizes_;
  // By term.
  std::vector<Stream> streams_;
  int64_t block_rows_ = 1;
  int64_t block_columns_ = 1;
};

}  // namespace

void add_fused_kernels(KernelTable& table) {
  table[ops::kFused] = [](const Graph& program, const Node& node) -> Kernel {
    const Schedule schedule(std::get<std::shared_ptr<const Formula>>(Op(program, node).attribute("formula")));
    return [schedule](Frame& frame) { Pass(schedule, frame).run(); };
  };
}

}  // namespace plait
