#include "compiler/analysis/footprint.h"

#include <algorithm>

#include "compiler/analysis/copies.h"
#include "compiler/analysis/cost.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"
#include "ir/view.h"

namespace plait {
namespace {

// A library's threads each have blocks of their own. The plan must not depend on the host, so this many are
// assumed.
constexpr int64_t kThreads = 4;
constexpr int64_t kMostPatchBytes = 8 << 20;
// oneDNN pads channels and matrices to whole blocks, which shows only beside small tensors.
constexpr int64_t kPaddingBytes = 128 << 10;

struct Workspace {
  int64_t expected = 0;
  int64_t allowance = 0;
};

class Kernel {
 public:
  Kernel(const Graph& program, const Node& node, const std::vector<Geometry>& shards, const Platform& platform)
      : program_(program), node_(node), op_(program, node), shards_(shards), platform_(platform) {}

  Workspace workspace() const {
    const OpInfo& info = op_info(op_.family());
    if (op_.tensor("query")) return of_attention();
    if (op_.family().starts_with("convolution")) return of_convolution();
    if (info.flops) return of_matmul();
    if (node_.is(ops::kUpdateSlice)) return {0, bytes(node_.operands[1])};  // for the undo log
    if (op_.family().starts_with("gelu") && platform_.convolution_copies)
      return {0, total(node_.operands)};  // oneDNN
    if (info.is_lookup) return {0, total(node_.results) + 4 * total(node_.operands, &Kernel::bytes_if_integral)};
    if (node_.call->pointwise || info.fusion.write) return {0, total(node_.operands, &Kernel::converted_bytes)};
    // Any other kernel gets contiguous operands, and may make a tensor like the largest.
    int64_t largest = 0;
    for (const ValueId id : node_.operands) largest = std::max(largest, wide_bytes(id));
    return {0, total(node_.operands, &Kernel::bytes_if_strided) +
                   (node_.operands.empty() ? 2 * total(node_.results) : largest)};
  }

 private:
  using Measure = int64_t (Kernel::*)(ValueId) const;

  int64_t elements(ValueId id) const { return product(shards_[id].sizes); }
  DType dtype(ValueId id) const { return program_.type(id).dtype; }
  int64_t bytes(ValueId id) const { return elements(id) * element_bytes(dtype(id)); }
  int64_t wide_bytes(ValueId id) const { return elements(id) * element_bytes(accumulation_type(dtype(id))); }
  int64_t bytes_if_integral(ValueId id) const { return is_integral(dtype(id)) ? bytes(id) : 0; }
  int64_t bytes_if_strided(ValueId id) const {
    const auto& [sizes, strides] = shards_[id];
    const Shape contiguous = contiguous_strides(sizes);
    const auto agrees = [&, &sizes = sizes, &strides = strides](int64_t d) {
      return sizes[d] == 1 || strides[d] == contiguous[d];
    };
    return std::ranges::all_of(iota(sizes.size()), agrees) ? 0 : bytes(id);
  }
  // BLAS takes a matrix by rows or by columns.
  int64_t bytes_unless_a_matrix(ValueId id) const {
    const Shape& strides = shards_[id].strides;
    return strides.size() < 2 || std::min(strides.back(), strides.end()[-2]) == 1 ? 0 : bytes(id);
  }
  // ATen first converts an operand to the dtype that it computes in.
  int64_t converted_bytes(ValueId id) const {
    if (node_.is(ops::kConvert) || node_.results.empty()) return 0;
    const DType made = dtype(node_.results[0]);
    const DType wanted = made == DType::boolean ? dtype(node_.operands[0]) : made;
    return dtype(id) == wanted && !is_narrow_on_a_core()
               ? 0
               : elements(id) * std::max<int64_t>(element_bytes(wanted), 4);
  }
  int64_t total(const std::vector<ValueId>& ids, Measure measure = &Kernel::bytes) const {
    int64_t sum = 0;
    for (const ValueId id : ids) sum += dtype(id) == DType::absent ? 0 : (this->*measure)(id);
    return sum;
  }
  int64_t all_wide() const {
    return total(node_.operands, &Kernel::wide_bytes) + total(node_.results, &Kernel::wide_bytes);
  }
  // A core's 16-bit kernels may work on float32 copies.
  bool is_narrow_on_a_core() const {
    return !platform_.is_asynchronous && !node_.call->pointwise &&
           wide_bytes(node_.operands.back()) > bytes(node_.operands.back());
  }

  Workspace of_matmul() const {
    const bool adds_groups = op_.tensor("offs") && dtype(node_.operands[0]) != dtype(node_.results[0]);
    const bool converts = !platform_.is_asynchronous && element_bytes(dtype(node_.operands[1])) == 2;
    return {0, total(node_.operands, &Kernel::bytes_unless_a_matrix) + (converts      ? all_wide() + kPaddingBytes
                                                                        : adds_groups ? total(node_.results)
                                                                                      : 0)};
  }

  // oneDNN copies the images and the weight into a layout of its own. cuDNN's workspace is of that order.
  Workspace of_convolution() const {
    const int64_t copies = total(node_.operands) + (node_.is("aten::convolution") ? total(node_.results) : 0);
    const int64_t strided = total(node_.operands, &Kernel::bytes_if_strided);
    if (!platform_.convolution_copies) return {0, copies + strided};
    // Without oneDNN, as for a single small image, the kernel unfolds the input's patches. With groups, oneDNN may
    // do so for a few images at a time.
    const Slot input = op_.tensor("input");
    const Shape& window = op_.tensor("weight").type.shape;
    const int64_t patches =
        wide_bytes(node_.operands[input.index]) * product(Shape(window.begin() + 2, window.end()));
    const int64_t images = std::max<int64_t>(op_.shard(input)[0], 1);
    const int64_t unfolded = input.type.dtype != DType::float32 || images == 1 ? patches
                             : op_.integer("groups") > 1 ? std::min(patches / images * kThreads, kMostPatchBytes)
                                                         : 0;
    return {copies,
            strided + (node_.is("aten::convolution") ? 0 : total(node_.results)) + unfolded + kPaddingBytes};
  }

  // The plain formula holds the scores, and in backward their gradient. Dropout doubles both.
  Workspace of_attention() const {
    const Slot query = op_.tensor("query");
    const Slot key = op_.tensor(op_.tensor("block") ? "block" : "key");
    const Shape& rows = shards_[node_.operands[query.index]].sizes;
    const int64_t keys = shards_[node_.operands[key.index]].sizes[2];
    const int64_t width = element_bytes(accumulation_type(query.type.dtype));
    const bool is_uneven = op_.tensor("value") && op_.tensor("value")[3].size != query[3].size;
    const bool is_plain = platform_.fuses_attention_dropout ? width > 4 : op_.has("dropout") || is_uneven;
    const int64_t matrices = (op_.tensor("grad_out") ? 2 : 1) * (op_.has("dropout") ? 2 : 1);
    const bool is_split = !op_.value(query).sharding.dims[2].empty();
    const bool converts = is_split || (!platform_.is_asynchronous && query.type.dtype != DType::float32);
    const int64_t mask = is_plain || (is_split && !op_.tensor("block")) ? 2 * rows[2] * keys * width : 0;
    // With few heads or many keys, a core runs PyTorch's kernel, which holds two blocks of scores.
    const bool has_blocks =
        !platform_.is_asynchronous &&
        (converts || rows[0] * shards_[node_.operands[key.index]].sizes[1] < kThreads || keys > 2048);
    const int64_t blocks =
        has_blocks ? 2 * kThreads * std::min<int64_t>(rows[2], 256) * std::min<int64_t>(keys, 512) * width : 0;
    const int64_t copies = is_plain || converts                      ? all_wide()
                           : platform_.is_asynchronous || has_blocks ? 2 * total(node_.results)
                                                                     : 0;
    return {is_plain ? matrices * rows[0] * rows[1] * rows[2] * keys * width : 0, mask + blocks + copies};
  }

  const Graph& program_;
  const Node& node_;
  const Op op_;
  const std::vector<Geometry>& shards_;
  const Platform& platform_;
};

}  // namespace

Footprint::Footprint(const Graph& program, const Platform& platform)
    : owner(iota(program.values.size())), workspace(program.nodes.size()), allowance(program.nodes.size()) {
  ShardLayouts layouts = follow_strides(program);
  copies = std::move(layouts.copies);
  for (size_t id = 0; id < program.values.size(); ++id) {
    const DType dtype = program.values[id].type.dtype;
    const int64_t exact = dtype == DType::absent ? 0 : product(layouts.shards[id].sizes) * element_bytes(dtype);
    bytes.push_back(ceil_div(exact, platform.block_bytes) * platform.block_bytes);
  }
  for (size_t n = 0; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    if (is_view(node)) {
      // The copy that ends a shared matmul is not counted as a collective, but takes memory like one.
      const bool gathers = node.is(ops::kReshard) && traffic_of(program, node).bytes_received > 0;
      if (!gathers && !copies[n]) owner[node.results[0]] = owner[node.operands[0]];
    } else if (!node.is(ops::kFused) && !node.is(ops::kPutTile) && collective_of(node) == nullptr &&
               !is_transfer(node)) {
      const Workspace needed = Kernel(program, node, layouts.shards, platform).workspace();
      workspace[n] = needed.expected;
      allowance[n] = needed.allowance;
    }
  }
}

}  // namespace plait
