// An embedding's gradient, and class losses, where each device has one range of the vocabulary. Each takes the ids
// in its range and gives zeros for the others, and a plait::check has held the ids against the whole vocabulary.
#include <ATen/ops/embedding_dense_backward.h>

#include "runtime/kernel.h"

namespace plait {
namespace {

at::Tensor outside(const at::Tensor& ids, Range range) {
  return ids.lt(range.start).logical_or_(ids.ge(range.stop));
}

// Ids that belong elsewhere become a padding row after the shard's own.
void embedding_backward(Frame& frame) {
  const Op op(frame.program, frame.node);
  const at::Tensor& ids = frame.operands[1];
  const Range own = frame.ranges(frame.result_value(), 0)[0];
  const at::Tensor skipped = outside(ids, own).logical_or_(ids.eq(op.integer("padding_idx")));
  const at::Tensor local = ids.sub(own.start).masked_fill_(skipped, own.size());
  frame.results[0] = at::embedding_dense_backward(frame.operands[0], local, own.size() + 1, own.size(),
                                                  op.flag("scale_grad_by_freq"))
                         .narrow(0, 0, own.size());
}

// ATen's own kernel, with each target that belongs elsewhere turned into an ignored one.
Kernel class_loss(const Graph& program, const Node& node) {
  const Op op(program, node);
  const int scores = op.tensor("self").index;
  const Sharding& sharding = program.values[node.operands[scores]].sharding;
  if (sharding.dims.size() < 2 || sharding.dims[1].empty()) return {};
  auto call = std::make_shared<Call>(*node.call);
  call->set("ignore_index", int64_t{-1});
  return [scores, target = op.tensor("target").index, ignored_id = op.integer("ignore_index"),
          kernel = aten_kernel({call})](Frame& frame) {
    const at::Tensor ids = frame.operands[target].to(at::kLong);
    const at::Tensor counted = ids.ne(ignored_id);
    const Range own = frame.ranges(frame.operand_value(scores), 1)[0];
    frame.operands[target] =
        ids.sub(own.start).masked_fill_(outside(ids, own).logical_or_(counted.logical_not()), -1);
    kernel(frame);
  };
}

}  // namespace

void add_vocabulary_kernels(KernelTable& table) {
  table["embedding_dense_backward"] = [](const Graph& program, const Node& node) {
    return program.values[node.results[0]].sharding.dims[0].empty() ? Kernel() : embedding_backward;
  };
  for (const char* family :
       {"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"}) {
    table[family] = class_loss;
  }
}

}  // namespace plait
