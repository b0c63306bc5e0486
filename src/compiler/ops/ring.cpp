// Attention over a split sequence. Each device keeps its queries, and the blocks of keys and values go round a
// ring, so none holds more than two of them. Backward, each block's gradient goes round behind it.
//
// With plain ranges, a causal mask would leave the first device one block of work and the last all of them. So the
// positions are first dealt out in turn, like cards, and then every device has half of each block to do.
#include "compiler/ops/families.h"
#include "compiler/spmd/reshard.h"
#include "ir/ops.h"

namespace plait::rules {
namespace {

constexpr int64_t kSequence = 2;

class RingWriter {
 public:
  RingWriter(Graph& program, const Node& node) : program_(program), node_(node), op_(program, node) {
    const Value query = program.values[operand("query")];
    axes_ = axes_of(query.sharding.dims[kSequence]);
    const int64_t length = query.type.shape[kSequence];
    const int64_t count = tile_count(axes_);
    striped_ = op_.flag("is_causal") && !op_.tensor("attn_mask") && length % count == 0 && length > count;
    tiling_ =
        striped_ ? merge_dims({{}, {{count, axes_}}}, {length / count, count}) : query.sharding.dims[kSequence];
  }

  void forward() {
    const ValueId query = striped("query");
    ValueId block = first_block();
    // The weighted sum of values, each row's greatest logsumexp so far, and its sum of weights.
    std::vector<ValueId> state;
    for (int64_t step = 0; step < tile_count(axes_); ++step) {
      if (step > 0) block = passed_on(block);
      const std::vector<ValueId> next{wide_like(node_.results[0]), wide_like(node_.results[1]),
                                      wide_like(node_.results[1])};
      Tensors tensors{{"query", query}, {"block", block}};
      for (size_t i = 0; i < state.size(); ++i) tensors.push_back({kState.at(i), state[i], static_cast<int>(i)});
      add_step(ops::kRingAttention, step, tensors, next);
      state = next;
    }
    give(state[0], node_.results[0]);
    give(state[1], node_.results[1]);
  }

  void backward() {
    const Tensors fixed{{"query", striped("query")},
                        {"grad_out", striped("grad_out")},
                        {"out", striped("out")},
                        {"logsumexp", striped("logsumexp")}};
    ValueId block = first_block();
    ValueId of_query = -1;
    ValueId of_block = -1;
    for (int64_t step = 0; step < tile_count(axes_); ++step) {
      if (step > 0) block = passed_on(block);
      Tensors tensors = fixed;
      tensors.push_back({"block", block});
      const std::vector<ValueId> parts{wide_like(node_.results[0]),
                                       like(block, accumulation_type(program_.type(block).dtype))};
      add_step(ops::kRingAttentionBackward, step, tensors, parts);
      of_query = step > 0 ? sum(of_query, parts[0]) : parts[0];
      of_block = step > 0 ? sum(passed_on(of_block), parts[1]) : parts[1];
    }
    const std::vector<ValueId> halves{wide_like(node_.results[1]), wide_like(node_.results[2])};
    add(ops::unary(ops::kUnpackBlock), {passed_on(of_block)}, halves);
    give(of_query, node_.results[0]);
    give(halves[0], node_.results[1]);
    give(halves[1], node_.results[2]);
  }

 private:
  struct Named {
    const char* name;
    ValueId id;
    int written_result = -1;
  };
  using Tensors = std::vector<Named>;
  static constexpr std::array kState{"total", "greatest", "weight"};

  ValueId operand(const char* name) const { return node_.operands[op_.tensor(name).index]; }

  void add(Call call, std::vector<ValueId> operands, std::vector<ValueId> results) {
    program_.nodes.push_back(
        node_for(node_, std::make_shared<Call>(std::move(call)), std::move(operands), std::move(results)));
  }

  ValueId like(ValueId other, DType dtype) {
    return program_.add_value(
        {.type = {program_.type(other).shape, dtype}, .sharding = program_.values[other].sharding});
  }

  ValueId tiled_like(ValueId other, DType dtype) {
    const ValueId id = like(other, dtype);
    program_.values[id].sharding.dims[kSequence] = tiling_;
    return id;
  }

  ValueId wide_like(ValueId other) { return tiled_like(other, accumulation_type(program_.type(other).dtype)); }

  void reshard(ValueId from, ValueId to) {
    add(*reshard_call(Collective::Kind::all_to_all, program_.values[from], program_.values[to]), {from}, {to});
  }

  ValueId striped(const char* name) {
    if (!striped_) return operand(name);
    const ValueId id = tiled_like(operand(name), program_.type(operand(name)).dtype);
    reshard(operand(name), id);
    return id;
  }

  void give(ValueId value, ValueId result) {
    const ValueId narrow = striped_ ? like(value, program_.type(result).dtype) : result;
    add(ops::unary(ops::kConvert), {value}, {narrow});
    if (striped_) reshard(narrow, result);
  }

  // Keys and values side by side, with room for as many positions on each device as on the first.
  ValueId first_block() {
    const std::vector<ValueId> halves{striped("key"), striped("value")};
    const ValueId id = like(halves[0], program_.type(halves[0]).dtype);
    Value& block = program_.values[id];
    int64_t& length = block.type.shape[kSequence];
    length = ceil_div(length, tile_count(axes_)) * tile_count(axes_);
    block.type.shape.back() *= 2;
    block.sharding.dims[kSequence] = {{length, axes_}};
    add({ops::kPackBlock, {{"key", Operand{0}}, {"value", Operand{1}}}}, halves, {id});
    return id;
  }

  ValueId passed_on(ValueId block) {
    const ValueId next = like(block, program_.type(block).dtype);
    const Axes ring = axes_of(program_.values[block].sharding.dims[kSequence]);
    add(collective_call(ops::kExchange, {Collective::Kind::collective_permute, ring}), {block}, {next});
    return next;
  }

  ValueId sum(ValueId a, ValueId b) {
    const ValueId total = like(a, program_.type(a).dtype);
    add({"aten::add_.Tensor", {{"self", Operand{0}, 0}, {"other", Operand{1}}}, /*pointwise=*/true}, {a, b},
        {total});
    return total;
  }

  void add_step(const char* op, int64_t step, Tensors tensors, const std::vector<ValueId>& results) {
    if (op_.tensor("attn_mask")) tensors.push_back({"attn_mask", operand("attn_mask")});
    Call call{op,
              {{"step", step},
               {"striped", striped_},
               {"is_causal", op_.flag("is_causal")},
               {"scale", op_.attribute("scale")}}};
    std::vector<ValueId> operands;
    for (const Named& tensor : tensors) {
      call.arguments.push_back({tensor.name, Operand{static_cast<int>(operands.size())}, tensor.written_result});
      operands.push_back(tensor.id);
    }
    add(std::move(call), std::move(operands), results);
  }

  Graph& program_;
  const Node& node_;
  const Op op_;
  Axes axes_;
  bool striped_;
  Tiling tiling_;
};

}  // namespace

void ring_attention(Graph& program, const Node& node) {
  RingWriter writer(program, node);
  Op(program, node).tensor("grad_out") ? writer.backward() : writer.forward();
}

}  // namespace plait::rules
