#include "compiler/lower/fusion/fuse.h"

#include <map>

#include "compiler/lower/fusion/batch.h"
#include "compiler/lower/fusion/recompute.h"
#include "compiler/ops/builder.h"
#include "compiler/spmd/simplify.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A decomposition that fuses has only ops that broadcast or reduce, and reshapes at its ends.
void shard_like_operands(Graph& program, const Node& node, ValueId id, const Stage& stage) {
  Value& value = program.values[id];
  value.sharding = Sharding::replicated(value.type.rank());
  value.sharding.stage = stage;
  for (const ValueId operand : node.operands) {
    const Value& source = program.values[operand];
    value.per_device |= source.per_device;
    for (int64_t d = 1; d <= std::min(value.type.rank(), source.type.rank()); ++d) {
      if (value.type.shape.end()[-d] == source.type.shape.end()[-d] && !source.sharding.dims.end()[-d].empty())
        value.sharding.dims.end()[-d] = source.sharding.dims.end()[-d];
    }
  }
}

bool fuses_decomposed(const Op& op, const Platform& platform) {
  const OpInfo& info = op_info(op.family());
  if (!info.fuses_decomposed || !info.fuses_decomposed(op)) return false;
  // A dimension of size 1 that is split could not be told from one that has been reduced.
  const auto suits = [&](const Slot& tensor) {
    const Shape& shape = tensor.type.shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] == 1 && !op.value(tensor).sharding.dims[d].empty()) return false;
    }
    return tensor.type.bytes() > 0 &&
           (is_integral(tensor.type.dtype) || accumulation_type(tensor.type.dtype) == DType::float32);
  };
  const auto is_out = [](const Argument& argument) { return argument.written_result >= 0; };
  return std::ranges::all_of(op.operands_and_results(), suits) &&
         std::ranges::none_of(op.node().call->arguments, is_out) &&
         (op.result().rank() == 0 || op.slot(0)[-1].size <= platform.max_row_width);
}

Graph decompose_what_fuses(const Graph& program, const Platform& platform) {
  Graph out = program.without_nodes();
  for (const Node& node : program.nodes) {
    const Op op(program, node);
    if (!fuses_decomposed(op, platform)) {
      out.nodes.push_back(node);
      continue;
    }
    const size_t first = out.nodes.size();
    Builder(out, node).replace(op, op_info(op.family()).decomposition);
    for (size_t n = first; n < out.nodes.size(); ++n) {
      for (const ValueId id : out.nodes[n].results) {
        if (id >= std::ssize(program.values)) shard_like_operands(out, out.nodes[n], id, stage_of(program, node));
      }
    }
  }
  return out;
}

// The gradient of a loss starts as `ones_like(loss)`, which need not wait for the loss.
void cut_false_dependencies(Graph& program) {
  for (Node& node : program.nodes) {
    const std::optional<int64_t>& value = op_info(op_family(node.call->op)).fills_with;
    if (!value || program.type(node.results[0]).rank() > 0) continue;
    node.call = std::make_shared<Call>(Call{ops::kFull, {{"value", *value}}});
    node.operands.clear();
  }
}

// Autocast casts an activation once for each matmul that takes it.
void merge_casts(Graph& program) {
  const std::vector<int> kernels = kernels_before(program);
  const std::vector<bool> is_output = output_flags(program);
  Shape replacement = iota(program.values.size());
  std::map<std::pair<ValueId, DType>, int> latest;
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    Node& node = program.nodes[n];
    for (ValueId& operand : node.operands) operand = static_cast<ValueId>(replacement[operand]);
    if (!node.is(ops::kConvert) || is_output[node.results[0]]) continue;
    int& earlier = latest.try_emplace({node.operands[0], program.type(node.results[0]).dtype}, n).first->second;
    const ValueId twin = program.nodes[earlier].results[0];
    const bool serves = kernels[n] - kernels[earlier] <= kNearKernels &&
                        program.values[twin].sharding == program.values[node.results[0]].sharding;
    if (!serves) earlier = n;
    replacement[node.results[0]] = program.nodes[earlier].results[0];
  }
}

}  // namespace

Graph fuse(Graph program, const Platform& platform) {
  program = decompose_what_fuses(program, platform);
  cut_false_dependencies(program);
  merge_casts(program);
  drop_dead_nodes(program);
  program = recompute_cheap_values(program, group_nodes(program, platform));
  drop_dead_nodes(program);
  program.nodes = batch_launches(program, group_nodes(program, platform), platform.batch_bytes);
  drop_dead_nodes(program);
  return program;
}

}  // namespace plait
