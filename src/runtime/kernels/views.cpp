#include "base/message.h"
#include "ir/ops.h"
#include "runtime/kernel.h"
#include "runtime/strides.h"

namespace plait {
namespace {

// The part of `whole` that has this shape. Each dimension that shrinks takes the next lifted start.
at::Tensor window(const Frame& frame, const at::Tensor& whole, c10::IntArrayRef shape, const Shape& steps) {
  at::DimVector strides(whole.strides());
  int64_t offset = whole.storage_offset();
  int next_start = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == whole.size(static_cast<int64_t>(d))) continue;
    offset += frame.scalars[next_start++].toInt() * strides[d];
    strides[d] *= steps[d];
  }
  return restrided(whole, shape, strides, offset);
}

at::Tensor strided(const Frame& frame, const at::Tensor& rows, c10::IntArrayRef shape, const Shape& within_row) {
  at::DimVector strides(rows.strides().begin(), rows.strides().end() - 1);
  const int64_t step = rows.stride(-1);
  for (const int64_t stride : within_row) strides.push_back(stride * step);
  return rows.as_strided(shape, strides, rows.storage_offset() + frame.scalars[0].toInt() * step);
}

// A maker for a kernel that needs one list of integers from its call.
template <typename Function>
KernelMaker with_list(const char* name, Function function) {
  return [=](const Graph& program, const Node& node) -> Kernel {
    return [=, list = Op(program, node).integers(name)](Frame& frame) { frame.results[0] = function(frame, list); };
  };
}

at::Tensor permute(Frame& frame, const Shape& dims) {
  at::Tensor& tensor = frame.operands[0];
  at::DimVector strides;
  for (const int64_t d : dims) strides.push_back(tensor.strides()[d]);
  const int64_t offset = tensor.storage_offset();
  return restrided(std::move(tensor), frame.result_shapes[0], strides, offset);
}

// The frame's tile of a shard of `whole`.
at::Tensor tile_of(const Frame& frame, at::Tensor shard, const Value& whole, const Value& tile) {
  for (int64_t d = 0; d < whole.type.rank(); ++d) {
    if (tile.sharding.dims[d] == whole.sharding.dims[d]) continue;
    const std::optional<Range> span =
        span_within(tile.sharding.dims[d], whole.sharding.dims[d], whole.type.shape[d], frame.device);
    PLAIT_ASSERT(span.has_value(), to_string(tile.sharding));
    shard = shard.slice(d, span->start, span->stop);
  }
  return shard;
}

void put_tile(Frame& frame) {
  frame.results[0] = frame.operands.size() > 1 ? frame.operands[1] : frame.new_result();
  if (frame.operands[0].numel() == 0) return;
  tile_of(frame, frame.results[0], frame.result_value(), frame.operand_value(0)).copy_(frame.operands[0]);
}

void bitcast(Frame& frame) {
  // A copy starts at an address that suits any element size.
  const at::Tensor bytes = frame.operands[0].clone(at::MemoryFormat::Contiguous).view({-1}).view(at::kByte);
  frame.results[0] = bytes.view(frame.result_dtype()).view(frame.result_shapes[0]);
}

}  // namespace

void add_view_kernels(KernelTable& table) {
  table[ops::kReshape] =
      always([](Frame& f) { f.results[0] = reshaped(std::move(f.operands[0]), f.result_shapes[0]); });
  table[ops::kExpand] = always([](Frame& f) { f.results[0] = f.operands[0].expand(f.result_shapes[0]); });
  table[ops::kConvert] = always([](Frame& f) { f.results[0] = f.operands[0].to(f.result_dtype()); });
  table[ops::kBitcast] = always(bitcast);
  table[ops::kToPerDevice] = table[ops::kFromPerDevice] = table[ops::kSumProcesses] =
      always([](Frame& f) { f.results[0] = f.operands[0]; });
  table[ops::kTakeTile] =
      always([](Frame& f) { f.results[0] = tile_of(f, f.operands[0], f.operand_value(0), f.result_value()); });
  table[ops::kPutTile] = always(put_tile);
  table[ops::kPermute] = with_list("dims", permute);
  table[ops::kSlice] = with_list(
      "steps", [](Frame& f, const Shape& steps) { return window(f, f.operands[0], f.result_shapes[0], steps); });
  table[ops::kUpdateSlice] = with_list("steps", [](Frame& f, const Shape& steps) {
    const at::Tensor part = window(f, f.operands[0], f.operands[1].sizes(), steps);
    if (f.restore != nullptr) {
      *f.restore = [saved = part.clone(), strides = part.strides().vec(), start = part.storage_offset()](
                       const at::Tensor& target) { target.as_strided(saved.sizes(), strides, start).copy_(saved); };
    }
    part.copy_(f.operands[1]);
    return f.operands[0];
  });
  table[ops::kStrided] = with_list("strides", [](Frame& f, const Shape& strides) {
    return strided(f, f.operands[0], f.result_shapes[0], strides);
  });
  table[ops::kUpdateStrided] = with_list("strides", [](Frame& f, const Shape& strides) {
    strided(f, f.operands[0], f.operands[1].sizes(), strides).copy_(f.operands[1]);
    return f.operands[0];
  });
}

}  // namespace plait
