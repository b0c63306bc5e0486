#include "compiler/lower/ragged_matmuls.h"

#include "compiler/ops/op.h"
#include "ir/ops.h"

namespace plait {
namespace {

constexpr int64_t kLongRow = 1024;

std::optional<int64_t> ragged_dim(const Op& op, const std::vector<bool>& is_transposed, int64_t unit) {
  const Node& node = op.node();
  const bool adds = node.is("aten::addmm") && op.number("alpha", 1) == 1 && op.number("beta", 1) == 1;
  const DType dtype = adds || node.is("aten::mm") ? op.slot(0).type.dtype : DType::absent;
  if (dtype != DType::bfloat16 && dtype != DType::float16) return std::nullopt;
  const auto is_ragged = [&](int64_t size) { return size >= kLongRow && size % unit != 0; };
  if (is_ragged(op.shard(op.result())[1])) return 1;
  if (adds) return std::nullopt;
  const bool by_columns = is_transposed[node.operands[0]];
  return is_ragged(op.shard(op.slot(0))[by_columns ? 0 : 1]) ? std::optional(by_columns ? 0 : 2) : std::nullopt;
}

}  // namespace

Graph split_ragged_matmuls(Graph program, int64_t unit) {
  std::vector<Node> nodes;
  std::vector<bool> is_transposed(program.values.size());
  for (const Node& node : program.nodes) {
    if (node.is(ops::kPermute)) is_transposed[node.results[0]] = !is_transposed[node.operands[0]];
    const std::optional<int64_t> dim = ragged_dim(Op(program, node), is_transposed, unit);
    if (!dim) {
      nodes.push_back(node);
      continue;
    }
    const auto count = static_cast<int>(node.operands.size());
    Call call{ops::kMmBulk,
              {{"mat1", Operand{count - 2}}, {"mat2", Operand{count - 1}}, {"dim", *dim}, {"unit", unit}}};
    if (count == 3) call.set("bias", Operand{0});
    Value bulk = program.values[node.results[0]];
    bulk.constraint = nullptr;
    // The two parts of a depth are added up before they are rounded.
    if (*dim == 2) bulk.type.dtype = accumulation_type(bulk.type.dtype);
    const bool rounds = bulk.type != program.type(node.results[0]);
    std::vector<ValueId> operands = node.operands;
    operands.push_back(program.add_value(bulk));
    nodes.push_back(node_for(node, std::make_shared<Call>(call), node.operands, {operands.back()}));

    call.op = ops::kMmRest;
    call.arguments.push_back({"out", Operand{count}, /*written_result=*/0});
    const ValueId total = rounds ? program.add_value(std::move(bulk)) : node.results[0];
    nodes.push_back(node_for(node, std::make_shared<Call>(std::move(call)), std::move(operands), {total}));
    if (rounds)
      nodes.push_back(node_for(node, std::make_shared<Call>(ops::unary(ops::kConvert)), {total}, node.results));
  }
  program.nodes = std::move(nodes);
  return program;
}

}  // namespace plait
