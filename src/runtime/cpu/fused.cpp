// Interprets a fusion body block by block. A block is a few rows, so that its values stay in the first-level cache
// and each operand and result crosses the memory bus once.
#include "runtime/kernels/fused.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "ir/ops.h"
#include "runtime/cpu/backend.h"
#include "runtime/cpu/vector/loops.h"
#include "runtime/cpu/vector/matrices.h"

namespace plait::cpu {
namespace {

using enum ScalarOp;

constexpr int64_t kBlockElements = 1024;
// Below this many blocks, a second thread costs more than it saves.
constexpr int64_t kBlocksPerThread = 32;
// A float sum over more rows than this loses digits, so it then moves into a double.
constexpr int64_t kRowsPerFlush = 64;

// Where each op's values lie while a block is worked on.
struct Plan {
  struct Place {
    Loop loop = nullptr;
    // For a load or a store that is not used as it lies.
    Copier transfer = nullptr;
    // In floats from the start of the scratch space. Otherwise the values are a number, or lie in the tensor of the
    // op `tensor`.
    int64_t scratch = -1;
    int tensor = -1;
  };

  std::vector<Place> places;
  // The ops that have work to do, and those that have a place in a tensor.
  std::vector<int> computed;
  std::vector<int> strided;
  std::vector<int> sums;
  std::vector<std::pair<int, int>> overwritable;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  int64_t scratch_size = 0;

  Plan(const FusionBody& body, const Walk& walk) : places(body.ops.size()) {
    if (walk.is_empty()) return;
    block_columns = walk.by_rows ? walk.sizes.back() : std::min(walk.sizes.back(), kBlockElements);
    block_rows = std::clamp<int64_t>(kBlockElements / block_columns, 1, walk.sizes.end()[-2]);
    std::vector<int> last_read(places.size(), -1);
    for (int i = 0; i < std::ssize(places); ++i) {
      for (const int input : body.ops[i].inputs) {
        if (input >= 0) last_read[input] = i;
      }
    }
    use_tensors_as_they_lie(body, walk, last_read);

    // By whether they hold integers, which take two floats each.
    std::array<Shape, 2> free;
    for (int i = 0; i < std::ssize(places); ++i) {
      const FusionBody::Op& op = body.ops[i];
      Place& place = places[i];
      if (has_strides(op.code)) strided.push_back(i);
      if (op.is_number || (has_strides(op.code) && place.tensor == i)) continue;
      computed.push_back(i);
      if (sums_rows(op.code)) sums.push_back(i);
      choose_loop(body, op, place);
      Shape& room = free[op.is_integer ? 1 : 0];
      if (op.code != store && place.tensor < 0) {
        if (room.empty() || sums_rows(op.code)) {
          room.push_back(scratch_size);
          scratch_size += ceil_div(block_rows * block_columns * (op.is_integer ? 2 : 1), 16) * 16;
        }
        place.scratch = room.back();
        room.pop_back();
      }
      for (const int input : op.inputs) {
        if (input < 0 || last_read[input] != i || places[input].scratch < 0) continue;
        Shape& own = free[body.ops[input].is_integer ? 1 : 0];
        if (std::ranges::count(own, places[input].scratch) == 0) own.push_back(places[input].scratch);
      }
    }
  }

 private:
  // An op writes straight to the result that stores it. That may be an operand which nothing reads afterwards.
  void use_tensors_as_they_lie(const FusionBody& body, const Walk& walk, const std::vector<int>& last_read) {
    for (int i = 0; i < std::ssize(places); ++i) {
      const FusionBody::Op& op = body.ops[i];
      const bool is_native = op.dtype == (op.is_integer ? DType::int64 : DType::float32);
      if (op.code == load && is_native && walk.ops[i].strides.back() <= 1) places[i].tensor = i;
      if (op.code != store || !is_native) continue;
      const int source = op.inputs[0];
      const bool fills_rows = walk.ops[source].varies && walk.ops[i].strides.back() == 1;
      if (fills_rows && is_elementwise(body.ops[source].code) && places[source].tensor < 0)
        places[source].tensor = places[i].tensor = i;
    }
    for (const auto& [result, operand] : overwritable_loads(body, walk)) {
      const auto op_of = [&](ScalarOp code, int tensor) {
        int i = 0;
        while (body.ops[i].code != code || walk.ops[i].tensor != tensor) ++i;
        return i;
      };
      const int stored = op_of(store, result);
      const int written_at = places[stored].tensor == stored ? body.ops[stored].inputs[0] : stored;
      const int loaded = op_of(load, operand);
      if (last_read[loaded] <= written_at) overwritable.emplace_back(result, operand);
    }
  }

  static void choose_loop(const FusionBody& body, const FusionBody::Op& op, Place& place) {
    if (op.code == load || op.code == store) {
      place.transfer = loops().transfer(op.dtype, op.code == store);
    } else if (op.code != index && op.code != bernoulli) {
      const ScalarOp code = moves_columns(op.code) ? copy : sums_rows(op.code) ? column_sum : op.code;
      place.loop = loops().find(code, body.ops[op.inputs[op.code == select ? 1 : 0]].is_integer, op.dtype);
    }
  }
};

// One run of a body. It walks the outer dimensions, then rows, then columns.
class Pass {
 public:
  explicit Pass(const BoundBody<Plan>& bound)
      : bound_(bound), ops_(bound.body->ops), walk_(bound.walk()), plan_(bound.plan()) {}

  void run() const {
    const Shape& sizes = walk_.sizes;
    int64_t blocks = ceil_div(sizes.back(), plan_.block_columns) * ceil_div(sizes.end()[-2], plan_.block_rows);
    for (size_t d = 0; d + 2 < sizes.size(); ++d) blocks *= sizes[d];

    // Each part keeps its own sums, so the result does not depend on which thread ends first.
    const int64_t parts = std::clamp<int64_t>(blocks / kBlocksPerThread, 1, at::get_num_threads());
    const int64_t sums_a_part = std::ssize(plan_.sums) * plan_.block_columns;
    std::vector<double> sums(parts * sums_a_part);
    const auto run_parts = [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part)
        run_blocks(blocks * part / parts, blocks * (part + 1) / parts, sums.data() + part * sums_a_part);
    };
    parts == 1 ? run_parts(0, 1) : at::parallel_for(0, parts, 1, run_parts);
    for (int64_t s = 0; s < std::ssize(plan_.sums); ++s)
      write_sum(plan_.sums[s], sums.data() + s * plan_.block_columns, parts, sums_a_part);
  }

 private:
  struct Block {
    // By op: its values, and the offset of its first element in its tensor.
    c10::SmallVector<Rows, 48> values;
    c10::SmallVector<int64_t, 48> offsets;
    int64_t rows = 0;
    int64_t columns = 0;
  };

  // Counted in the op's own elements.
  Rows moved(int op, Rows rows, int64_t elements) const {
    rows.data += elements * (ops_[op].is_integer ? 2 : 1);
    return rows;
  }

  void run_blocks(int64_t first, int64_t last, double* sums) const {
    float* const scratch = this_threads_scratch(plan_.scratch_size);
    const Shape& sizes = walk_.sizes;
    const size_t dims = sizes.size();
    Block block{c10::SmallVector<Rows, 48>(ops_.size()), c10::SmallVector<int64_t, 48>(ops_.size())};
    c10::SmallVector<int64_t, 48> numbers(ops_.size());
    for (size_t i = 0; i < ops_.size(); ++i) {
      const Plan::Place& place = plan_.places[i];
      const bool varies = walk_.ops[i].varies || sums_rows(ops_[i].code);
      if (ops_[i].is_number) {
        const auto real = static_cast<float>(bound_.numbers[i].real);
        numbers[i] = bound_.numbers[i].integer;
        if (!ops_[i].is_integer) std::memcpy(&numbers[i], &real, sizeof(real));
        block.values[i] = {reinterpret_cast<float*>(&numbers[i]), 0, true};
      } else if (place.tensor >= 0) {
        block.values[i] = {nullptr, walk_.ops[place.tensor].strides[dims - 2], !varies};
      } else if (place.scratch >= 0) {
        block.values[i] = {scratch + place.scratch,
                           varies ? std::min(walk_.ops[i].columns, plan_.block_columns) : 1, !varies};
      }
    }
    for (const int i : plan_.sums) std::fill_n(block.values[i].data, plan_.block_columns, 0.0F);

    c10::SmallVector<int64_t, 6> steps(dims, 1);
    steps[dims - 2] = plan_.block_rows;
    steps[dims - 1] = plan_.block_columns;
    c10::SmallVector<int64_t, 6> at(dims);
    for (int64_t d = static_cast<int64_t>(dims) - 1, rest = first; d >= 0; --d) {
      const int64_t count = ceil_div(sizes[d], steps[d]);
      at[d] = rest % count * steps[d];
      rest /= count;
    }
    for (int64_t number = first, unflushed = 0; number < last; ++number) {
      for (const int i : plan_.strided) {
        block.offsets[i] =
            std::inner_product(at.begin(), at.end(), walk_.ops[i].strides.begin(), walk_.ops[i].first_index);
        if (plan_.places[i].tensor != i) continue;
        const int holder = ops_[i].code == store ? ops_[i].inputs[0] : i;
        block.values[holder].data =
            moved(i, {reinterpret_cast<float*>(bound_.addresses[i]), 0, false}, block.offsets[i]).data;
      }
      block.rows = std::min(plan_.block_rows, sizes[dims - 2] - at[dims - 2]);
      block.columns = std::min(plan_.block_columns, sizes[dims - 1] - at[dims - 1]);
      for (const int i : plan_.computed) compute(i, block);
      unflushed += block.rows;
      if (unflushed >= kRowsPerFlush || number + 1 == last) {
        flush_sums(block, sums);
        unflushed = 0;
      }
      for (size_t d = dims; d-- > 0; at[d] = 0) {
        at[d] += steps[d];
        if (at[d] < sizes[d]) break;
      }
    }
  }

  int64_t columns_of(int op, const Block& block) const {
    return walk_.by_rows ? walk_.ops[op].columns : block.columns;
  }

  void compute(int i, const Block& block) const {
    const FusionBody::Op& op = ops_[i];
    const Loop loop = plan_.places[i].loop;
    const auto [a, b, c] = op.inputs;
    const Rows out = block.values[i];
    std::array inputs{block.values[std::max(a, 0)], block.values[std::max(b, 0)], block.values[std::max(c, 0)]};
    const int64_t columns = out.repeats ? 1 : columns_of(i, block);
    const auto start = [](const Rows& number) { return *reinterpret_cast<const int64_t*>(number.data); };
    if (is_elementwise(op.code)) {
      // Values of one column, such as a row's statistics, are then vectorised across the rows.
      for (Rows& input : inputs) input.repeats &= columns > 1 || input.stride == 0;
      loop(out, inputs.data(), block.rows, columns);
    } else if (reduces_row(op.code) || sums_rows(op.code)) {
      loop(out, inputs.data(), block.rows, columns_of(a, block));
    } else if (has_strides(op.code)) {
      reach_tensor(i, block, inputs, op.code == store ? columns_of(i, block) : columns);
    } else if (op.code == pick) {
      for (int64_t r = 0; r < block.rows; ++r) {
        const int64_t wanted = start(moved(b, inputs[1], r * inputs[1].stride));
        const int64_t column = inputs[0].repeats ? 0 : std::clamp<int64_t>(wanted, 0, columns_of(a, block) - 1);
        const Rows element = moved(a, inputs[0], r * inputs[0].stride + column);
        loop(moved(i, out, r), &element, 1, 1);
      }
    } else if (op.code == slice) {
      inputs[0] = moved(a, inputs[0], inputs[0].repeats ? 0 : start(inputs[1]));
      loop(out, inputs.data(), block.rows, columns);
    } else {
      loop(out, inputs.data(), block.rows, columns_of(a, block));
      loop(moved(i, out, op.code == ScalarOp::join ? columns_of(a, block) : start(inputs[2])), &inputs[1],
           block.rows, columns_of(b, block));
    }
  }

  void reach_tensor(int i, const Block& block, const std::array<Rows, 3>& inputs, int64_t columns) const {
    const FusionBody::Op& op = ops_[i];
    const int64_t row_step = walk_.ops[i].strides.end()[-2];
    const int64_t step = walk_.ops[i].strides.back();
    const Rows values = op.code == store ? inputs[0] : block.values[i];
    const auto integer = [&](int k) { return bound_.numbers[op.inputs[k]].integer; };
    for (int64_t r = 0; r < block.rows; ++r) {
      const int64_t offset = block.offsets[i] + r * row_step;
      const Rows row = moved(i, values, r * values.stride);
      if (op.code == bernoulli) {
        loops().bernoulli(row.data, {integer(0), integer(1), integer(2)}, offset, step, columns);
      } else if (op.code == index) {
        for (int64_t k = 0; k < columns; ++k) reinterpret_cast<int64_t*>(row.data)[k] = offset + k * step;
      } else {
        plan_.places[i].transfer(row, bound_.addresses[i] + offset * element_bytes(op.dtype), step, columns);
      }
    }
  }

  void flush_sums(const Block& block, double* sums) const {
    for (const int i : plan_.sums) {
      for (int64_t c = 0; c < plan_.block_columns; ++c) *sums++ += std::exchange(block.values[i].data[c], 0.0F);
    }
  }

  void write_sum(int i, const double* sums, int64_t parts, int64_t sums_a_part) const {
    std::vector<double> totals(ops_[i].code == total ? 1 : walk_.ops[i].columns);
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t c = 0; c < plan_.block_columns; ++c)
        totals[std::min<size_t>(c, totals.size() - 1)] += sums[part * sums_a_part + c];
    }
    std::vector<float> rounded(totals.begin(), totals.end());
    loops().transfer(ops_[i].dtype, true)({rounded.data(), 0, false}, bound_.addresses[i], 1, std::ssize(rounded));
  }

  const BoundBody<Plan>& bound_;
  const std::vector<FusionBody::Op>& ops_;
  const Walk& walk_;
  const Plan& plan_;
};

}  // namespace

void add_fused_kernels(KernelTable& table) {
  table[ops::kFused] = [](const Graph& /*program*/, const Node& node) -> Kernel {
    return [fused = std::make_shared<FusedNode<Plan>>(ops::bodies_of(*node.call))](Frame& frame) {
      fused->bind(frame, [](const BoundBody<Plan>& bound) { Pass(bound).run(); });
    };
  };
}

}  // namespace plait::cpu
