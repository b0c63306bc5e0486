// Launches the bodies of a fused node. Those whose walks give one text share a launch.
#include "runtime/kernels/fused.h"

#include <bit>
#include <limits>

#include "ir/ops.h"
#include "runtime/cuda/backend.h"
#include "runtime/cuda/body_printer.h"

namespace plait::cuda {
namespace {

// A sum over rows has a row of partial sums for each block, so it takes only enough blocks to fill the GPU. So
// do rows that are read twice, which then stay in the cache.
constexpr int64_t kThreadsPerMultiprocessor = 1024;
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

struct Plan {
  KernelShape aligned;
  std::vector<std::pair<int, int>> overwritable;

  Plan(const FusionBody& body, const Walk& walk)
      : aligned(body, walk, kWidestVector), overwritable(overwritable_loads(body, walk)) {}
};

using Bound = BoundBody<Plan>;

int alignment_of(const Bound& bound) {
  const std::vector<FusionBody::Op>& ops = bound.body->ops;
  int64_t vector = kWidestVector;
  for (size_t i = 0; i < ops.size(); ++i) {
    const FusionBody::Op& op = ops[i];
    if (op.code == ScalarOp::slice || op.code == ScalarOp::paste) {
      vector = std::gcd(vector, bound.numbers[op.inputs[op.code == ScalarOp::slice ? 1 : 2]].integer);
    } else if ((op.code == ScalarOp::load || op.code == ScalarOp::store) && is_dense(op, bound.walk().ops[i])) {
      vector = std::gcd(vector, std::bit_cast<int64_t>(bound.addresses[i]) / element_bytes(op.dtype));
    }
  }
  return static_cast<int>(vector);
}

// One body's blocks, and the memory for its sums: floats, and then counters.
struct Grid {
  int64_t tile_blocks = 1;
  int64_t row_blocks = 1;
  int64_t column_floats = 0;
  int64_t total_floats = 0;
  int64_t column_counters = 0;
  int64_t total_counters = 0;

  // `filling` blocks keep the GPU busy, and all run at once.
  Grid(const Bound& bound, const KernelShape& shape, int64_t filling) {
    const Walk& walk = bound.walk();
    const bool only_fills = shape.column_sums > 0 || shape.rows == KernelShape::Rows::streamed;
    const int64_t most = only_fills ? filling : shape.totals > 0 ? 2 * filling : kMaxBlocks;
    int64_t width = 1;
    for (size_t i = 0; i < walk.ops.size(); ++i)
      width = std::max(width, is_result(bound.body->ops[i].code) ? walk.ops[i].columns : 1);
    // A block that sums columns keeps to one tile.
    if (shape.rows == KernelShape::Rows::tiled)
      tile_blocks = std::min(ceil_div(width, shape.tile()), shape.column_sums > 0 ? kMaxBlocks : most);
    row_blocks = std::clamp<int64_t>(most / tile_blocks, 1, ceil_div(walk.row_count(), shape.lines));
    if (shape.column_sums > 0) column_counters = tile_blocks * partial_rows(row_blocks);
    if (shape.totals > 0) total_counters = partial_rows(tile_blocks * row_blocks);
    column_floats = column_counters * shape.column_sums * shape.tile();
    total_floats = total_counters * shape.padded_totals();
  }
};

struct Compiled {
  std::vector<Word> words;
  int64_t capacity;
  Function function;
  int64_t filling;
};

class Launcher {
 public:
  explicit Launcher(const FusionBodies& bodies) : node_(bodies) {}

  void run(Frame& frame) {
    auto& stream = static_cast<CudaStream&>(frame.stream);
    std::vector<std::pair<KernelShape, std::vector<Bound>>> launches;
    node_.bind(frame, [&](Bound bound) {
      const int alignment = alignment_of(bound);
      KernelShape shape = alignment >= bound.plan().aligned.vector
                              ? bound.plan().aligned
                              : KernelShape(*bound.body, bound.walk(), alignment);
      const auto same =
          std::ranges::find_if(launches, [&](const auto& launch) { return launch.first.key == shape.key; });
      (same != launches.end() ? *same : launches.emplace_back(std::move(shape), std::vector<Bound>{}))
          .second.push_back(std::move(bound));
    });
    for (const auto& [shape, bodies] : launches) {
      const Compiled& kernel = compiled(stream.gpu(), shape, bodies);
      for (size_t first = 0; first < bodies.size(); first += kernel.capacity)
        launch(stream, kernel, shape,
               std::span(bodies).subspan(first, std::min<size_t>(kernel.capacity, bodies.size() - first)));
    }
  }

 private:
  const Compiled& compiled(Gpu& gpu, const KernelShape& shape, const std::vector<Bound>& bodies) {
    const std::scoped_lock lock(mutex_);
    auto found = compiled_[&gpu].find(shape.key);
    if (found == compiled_[&gpu].end()) {
      PrintedKernel printed = print_kernel(*bodies[0].body, bodies[0].walk(), shape, std::ssize(bodies));
      const Function function = gpu.function(printed.source);
      const int64_t blocks = std::min<int64_t>(kThreadsPerMultiprocessor / shape.threads(),
                                               Gpu::resident_blocks(function, shape.threads()));
      Compiled kernel{std::move(printed.words), printed.capacity, function, blocks * gpu.multiprocessors()};
      found = compiled_[&gpu].emplace(shape.key, std::move(kernel)).first;
    }
    return found->second;
  }

  static void launch(CudaStream& stream, const Compiled& kernel, const KernelShape& shape,
                     std::span<const Bound> bodies) {
    std::vector<Grid> grids;
    int64_t float_count = 0;
    int64_t counter_count = 0;
    for (const Bound& bound : bodies) {
      const Grid& grid = grids.emplace_back(bound, shape, kernel.filling);
      float_count += grid.column_floats + grid.total_floats;
      counter_count += grid.column_counters + grid.total_counters;
    }
    const at::Tensor partials = float_count > 0 ? stream.empty({float_count}, at::kFloat) : at::Tensor();
    int64_t floats = float_count > 0 ? std::bit_cast<int64_t>(partials.data_ptr()) : 0;
    int64_t counters = float_count > 0 ? std::bit_cast<int64_t>(stream.counters(counter_count)) : 0;

    Shape arguments(kernel.capacity, std::numeric_limits<int64_t>::max());
    int64_t blocks = 0;
    for (size_t b = 0; b < bodies.size(); ++b) {
      const Grid& grid = grids[b];
      arguments[b] = std::exchange(blocks, blocks + grid.tile_blocks * grid.row_blocks);
      for (const Word& word : kernel.words) arguments.push_back(value_of(word, bodies[b], grid, floats, counters));
      floats += 4 * (grid.column_floats + grid.total_floats);
      counters += 4 * (grid.column_counters + grid.total_counters);
    }
    arguments.resize(kernel.capacity * (kernel.words.size() + 1));
    stream.launch(kernel.function, blocks, shape.threads(), arguments);
  }

  static int64_t value_of(const Word& word, const Bound& bound, const Grid& grid, int64_t floats,
                          int64_t counters) {
    const Walk& walk = bound.walk();
    switch (word.kind) {
      case Word::Kind::address: return std::bit_cast<int64_t>(bound.addresses[word.op]);
      case Word::Kind::stride: return walk.ops[word.op].strides[word.dim];
      case Word::Kind::first_index: return walk.ops[word.op].first_index;
      case Word::Kind::size: return walk.sizes[word.dim];
      case Word::Kind::row_count: return walk.row_count();
      case Word::Kind::tile_blocks: return grid.tile_blocks;
      case Word::Kind::row_blocks: return grid.row_blocks;
      case Word::Kind::partials: return floats;
      case Word::Kind::counters: return counters;
      case Word::Kind::total_partials: return floats + 4 * grid.column_floats;
      case Word::Kind::total_counters: return counters + 4 * grid.column_counters;
      case Word::Kind::number: break;
    }
    const auto& [real, integer] = bound.numbers[word.op];
    return bound.body->ops[word.op].is_integer ? integer : std::bit_cast<uint32_t>(static_cast<float>(real));
  }

  FusedNode<Plan> node_;
  std::mutex mutex_;
  std::map<Gpu*, std::map<Key, Compiled>> compiled_;
};

}  // namespace

void add_fused_kernels(KernelTable& table) {
  table[ops::kFused] = [](const Graph& /*program*/, const Node& node) -> Kernel {
    return
        [launcher = std::make_shared<Launcher>(ops::bodies_of(*node.call))](Frame& frame) { launcher->run(frame); };
  };
}

}  // namespace plait::cuda
