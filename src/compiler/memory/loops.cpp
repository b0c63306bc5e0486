#include "compiler/memory/loops.h"

#include <algorithm>
#include <map>

#include "base/message.h"
#include "compiler/analysis/cost.h"
#include "compiler/ops/op.h"
#include "compiler/spmd/simplify.h"
#include "compiler/spmd/widen.h"
#include "ir/ops.h"

namespace plait {
namespace {

CallPtr shared(Call call) { return std::make_shared<Call>(std::move(call)); }

CallPtr with_wide_sums(const Call& fused) {
  FusionBodies bodies = ops::bodies_of(fused);
  for (FusionBody::Op& op : bodies[0].ops) {
    if (sums_rows(op.code)) op.dtype = accumulation_type(op.dtype);
  }
  return ops::fused(std::move(bodies));
}

}  // namespace

Loops::Loops(const Graph& program, TimeSplit split)
    : program_(program),
      split_(std::move(split)),
      makers_(program.values.size(), {-1, 0}),
      is_needed_whole_(output_flags(program)),
      twin_(iota(program.values.size())) {
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    const Node& node = program.nodes[n];
    for (size_t r = 0; r < node.results.size(); ++r) makers_[node.results[r]] = {n, node.operands.size() + r};
  }
  leave_out_idle_views();
  gather_loops();
}

const TiledNode& Loops::tiled(int n) const {
  const std::optional<TiledNode>& found = split_.nodes[n];
  PLAIT_ASSERT(found.has_value(), program_.nodes[n].call->op);
  return *found;
}

const Sharding* Loops::made_as(ValueId id) const {
  const auto [n, slot] = makers_[id];
  return n >= 0 && is_tiled(n) && split_.splits(tiled(n).shardings[slot]) ? &tiled(n).shardings[slot] : nullptr;
}

bool Loops::reads_tiles(int n, size_t operand) const {
  const Sharding* made = is_tiled(n) ? made_as(program_.nodes[n].operands[operand]) : nullptr;
  return made != nullptr && *made == tiled(n).shardings[operand];
}

bool Loops::is_one_box(ValueId id, const Sharding& tiles) const {
  const Value& whole = program_.values[id];
  return std::ranges::all_of(iota(tiles.dims.size()), [&](int64_t d) {
    return tiles.dims[d] == whole.sharding.dims[d] ||
           span_within(tiles.dims[d], whole.sharding.dims[d], whole.type.shape[d], 0);
  });
}

// A view at either end of a loop would be put together again, by copying.
void Loops::leave_out_idle_views() {
  const auto count = static_cast<int>(program_.nodes.size());
  for (int n = 0; n < count; ++n) {
    const Node& node = program_.nodes[n];
    if (is_tiled(n) && is_view(node) && !reads_tiles(n, 0) && is_one_box(node.results[0], tiled(n).shardings[1]))
      split_.nodes[n].reset();
  }
  std::vector<bool> has_tile_reader(program_.values.size());
  for (int n = count; n-- > 0;) {
    const Node& node = program_.nodes[n];
    if (is_tiled(n) && is_view(node) && !has_tile_reader[node.results[0]] &&
        is_one_box(node.operands[0], tiled(n).shardings[0]))
      split_.nodes[n].reset();
    for (size_t i = 0; i < node.operands.size(); ++i)
      (reads_tiles(n, i) ? has_tile_reader : is_needed_whole_)[node.operands[i]] = true;
  }
}

void Loops::gather_loops() {
  std::vector<int> tile_reads(program_.values.size());
  for (int n = 0; n < std::ssize(program_.nodes); ++n) {
    for (size_t i = 0; i < program_.nodes[n].operands.size(); ++i)
      tile_reads[program_.nodes[n].operands[i]] += reads_tiles(n, i) ? 1 : 0;
  }
  const auto spill = [&](ValueId id) {
    const Value& value = program_.values[id];
    largest_spill_ = std::max(largest_spill_, local_bytes(value) / element_bytes(value.type.dtype));
  };
  // By value: the loop after which it is whole.
  std::vector<int> waits_for(program_.values.size(), -1);
  std::vector<int> loop;
  std::vector<int> after;
  int reads_left = 0;
  bool holds_back_common = false;
  // All the gathers that a loop needs come before it, so a weight's second one would only take memory.
  std::multimap<ValueId, ValueId> gathers;
  const auto close = [&] {
    if (loop.empty()) return;
    steps_.push_back(std::exchange(loop, {}));
    for (const int n : std::exchange(after, {})) steps_.push_back({n});
    ++count_;
    reads_left = 0;
    holds_back_common = false;
    gathers.clear();
  };
  const auto waits = [&](int n) {
    const std::vector<ValueId>& operands = program_.nodes[n].operands;
    return std::ranges::any_of(iota(operands.size()), [&](int64_t i) {
      return !reads_tiles(n, i) && waits_for[twin_[operands[i]]] == count_;
    });
  };

  for (int n = 0; n < std::ssize(program_.nodes); ++n) {
    const Node& node = program_.nodes[n];
    if (!is_tiled(n)) {
      const bool is_common = is_common_collective(program_, node);
      if (node.is(ops::kReshard) && !loop.empty() && !waits(n)) {
        const auto [first, last] = gathers.equal_range(node.operands[0]);
        const Value& made = program_.values[node.results[0]];
        const auto known = std::find_if(first, last, [&](const auto& entry) {
          return program_.values[entry.second].sharding == made.sharding &&
                 program_.type(entry.second) == made.type;
        });
        if (known != last) twin_[node.results[0]] = known->second;
      }
      const bool goes_after = waits(n) || node.scope.phase == Phase::update || (is_common && holds_back_common);
      if (loop.empty() || !goes_after) {
        if (node.is(ops::kReshard)) gathers.emplace(node.operands[0], twin_[node.results[0]]);
        steps_.push_back({n});
        continue;
      }
      after.push_back(n);
      holds_back_common |= is_common;
      for (const ValueId id : node.results) waits_for[id] = count_;
      continue;
    }
    if (waits(n) || (!loop.empty() && program_.nodes[loop.back()].scope.microbatch != node.scope.microbatch))
      close();
    loop.push_back(n);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (!reads_tiles(n, i)) continue;
      waits_for[node.operands[i]] == count_ ? static_cast<void>(--reads_left) : spill(node.operands[i]);
    }
    for (const ValueId id : node.results) {
      waits_for[id] = count_;
      reads_left += tile_reads[id];
      if (made_as(id) != nullptr && is_needed_whole_[id]) spill(id);
    }
    if (reads_left == 0) close();
  }
  close();
}

class Loops::Writer {
 public:
  Writer(const Loops& loops, const Cluster& cluster)
      : loops_(loops),
        program_(loops.program_),
        cluster_(cluster),
        time_(loops.split_.time),
        out_{program_.without_nodes()},
        tiles_(program_.values.size()),
        so_far_(program_.values.size(), -1) {}

  std::optional<Rewritten> run() {
    for (const std::vector<int>& step : loops_.steps_) {
      if (loops_.is_tiled(step[0])) {
        write_loop(step);
        continue;
      }
      for (ValueId& id : nodes().emplace_back(program_.nodes[step[0]]).operands)
        id = static_cast<ValueId>(loops_.twin_[id]);
    }
    return is_possible_ ? std::optional(std::move(out_)) : std::nullopt;
  }

 private:
  std::vector<Node>& nodes() { return out_.program.nodes; }
  bool is_last_tile() const { return tile_ + 1 == time_.size; }

  ValueId add_like(ValueId id, const Sharding& sharding) {
    const Value& value = program_.values[id];
    return out_.program.add_value({.type = value.type, .parameter = value.parameter, .sharding = sharding});
  }

  void write_loop(const std::vector<int>& loop) {
    double seconds = 0;
    const Node* largest = &program_.nodes[loop[0]];
    const auto bytes = [&](const Node* node) {
      return loops_.made_as(node->results[0]) != nullptr ? local_bytes(program_.values[node->results[0]]) : 0;
    };
    for (const int n : loop) {
      const Node& node = program_.nodes[n];
      seconds -= seconds_of(program_, node, cluster_);
      if (!is_view(node) && bytes(&node) > bytes(largest)) largest = &node;
    }
    size_t first = 0;
    for (tile_ = 0; tile_ < time_.size; ++tile_) {
      first = nodes().size();
      for (const int n : loop) write_node(n);
    }
    for (size_t n = first; n < nodes().size(); ++n)
      seconds += static_cast<double>(time_.size) * seconds_of(out_.program, nodes()[n], cluster_);
    out_.savings.emplace_back(Saving::Kind::tiled, *largest, bytes(largest), std::max(seconds, 0.0), time_.size);
  }

  ValueId operand_of(int n, size_t i, const Node& user) {
    if (loops_.reads_tiles(n, i)) return tiles_[program_.nodes[n].operands[i]][tile_];
    const auto whole = static_cast<ValueId>(loops_.twin_[program_.nodes[n].operands[i]]);
    const Sharding& wanted = loops_.tiled(n).shardings[i];
    if (!loops_.split_.splits(wanted)) return whole;
    is_possible_ &= tile_ > 0 || loops_.is_one_box(whole, wanted);
    return nodes().emplace_back(node_for(user, take_, {whole}, {add_like(whole, wanted)})).results[0];
  }

  // For a grouped matmul: where its groups end, counted from the tile's first row.
  ValueId offsets_in_tile(const Node& node, int slot) {
    const Value& left = out_.program.values[node.operands[0]];
    const size_t dim = out_.program.type(node.operands[1]).rank() == 3 ? 0 : 1;
    const Range rows = local_ranges(left.sharding.dims[dim], left.type.shape[dim], node.tile).at(0);
    const std::array calls{
        Call{"aten::clamp", {{"self", Operand{0}}, {"min", rows.start}, {"max", rows.stop}}, true},
        Call{"aten::sub.Scalar", {{"self", Operand{0}}, {"other", rows.start}}, true}};
    ValueId id = node.operands[slot];
    for (const Call& call : calls)
      id = nodes()
               .emplace_back(node_for(node, shared(call), {id}, {out_.program.add_value(out_.program.values[id])}))
               .results[0];
    return id;
  }

  void write_node(int n) {
    const Node& source = program_.nodes[n];
    const TiledNode& tiled = loops_.tiled(n);
    Node node = source;
    node.call = tiled.call;
    node.tile += tile_ * time_.stride;
    for (size_t i = 0; i < node.operands.size(); ++i) node.operands[i] = operand_of(n, i, node);
    if (const Slot offsets = Op(out_.program, node).tensor("offs"))
      node.operands[offsets.index] = offsets_in_tile(node, offsets.index);
    std::optional<DType> narrow;
    for (size_t r = 0; r < node.results.size(); ++r) {
      node.results[r] = add_like(source.results[r], tiled.shardings[node.operands.size() + r]);
      DType& dtype = out_.program.values[node.results[r]].type.dtype;
      if (loops_.made_as(source.results[r]) == nullptr && dtype != accumulation_type(dtype))
        narrow = std::exchange(dtype, accumulation_type(dtype));
    }

    // A matmul adds to its sum by itself.
    const bool adds = tile_ > 0 && node.is("aten::mm") && loops_.made_as(source.results[0]) == nullptr;
    if (adds) {
      node.call = add_matmul_;
      node.operands.insert(node.operands.begin(), so_far_[source.results[0]]);
    } else if (narrow && node.is(ops::kFused)) {
      node.call = with_wide_sums(*node.call);
    }
    if (narrow && !adds && !node.is(ops::kFused)) {
      append_widened(out_.program, node, *narrow);
    } else {
      nodes().push_back(node);
    }
    for (size_t r = 0; r < node.results.size(); ++r) {
      const ValueId id = source.results[r];
      if (loops_.made_as(id) != nullptr) {
        keep_tile(node, id, node.results[r]);
      } else if (loops_.is_needed_whole_[id]) {
        add_up(node, id, node.results[r], adds);
      }
    }
  }

  void keep_tile(const Node& maker, ValueId id, ValueId tile) {
    tiles_[id].push_back(tile);
    if (!loops_.is_needed_whole_[id]) return;
    is_possible_ &= tile_ > 0 || loops_.is_one_box(id, *loops_.made_as(id));
    const ValueId whole = is_last_tile() ? id : add_like(id, program_.values[id].sharding);
    nodes().push_back(tile_ == 0 ? node_for(maker, put_first_, {tile}, {whole})
                                 : node_for(maker, put_, {tile, so_far_[id]}, {whole}));
    so_far_[id] = whole;
  }

  void add_up(const Node& maker, ValueId id, ValueId part, bool is_added) {
    if (tile_ > 0 && !is_added) {
      const ValueId sum = out_.program.add_value(out_.program.values[part]);
      nodes().push_back(node_for(maker, add_, {so_far_[id], part}, {sum}));
      part = sum;
    }
    so_far_[id] = part;
    if (!is_last_tile()) return;
    if (out_.program.type(part) == program_.type(id)) {
      nodes().back().results[0] = id;
    } else {
      nodes().push_back(node_for(maker, shared(ops::unary(ops::kConvert)), {part}, {id}));
    }
  }

  const CallPtr take_ = shared(ops::unary(ops::kTakeTile));
  const CallPtr put_first_ = shared({ops::kPutTile, {{"tile", Operand{0}}}});
  const CallPtr put_ = shared({ops::kPutTile, {{"tile", Operand{0}}, {"out", Operand{1}, 0}}});
  const CallPtr add_ = shared({"aten::add_.Tensor", {{"self", Operand{0}, 0}, {"other", Operand{1}}}, true});
  const CallPtr add_matmul_ =
      shared({ops::kAddMatmul, {{"self", Operand{0}, 0}, {"mat1", Operand{1}}, {"mat2", Operand{2}}}});

  const Loops& loops_;
  const Graph& program_;
  const Cluster& cluster_;
  const Axis time_;
  Rewritten out_;
  // By value: its tiles, and the whole tensor or the sum as far as it has been made.
  std::vector<std::vector<ValueId>> tiles_;
  std::vector<ValueId> so_far_;
  int64_t tile_ = 0;
  bool is_possible_ = true;
};

std::optional<Rewritten> Loops::write(const Cluster& cluster) const {
  if (count_ == 0) return std::nullopt;
  std::optional<Rewritten> written = Writer(*this, cluster).run();
  if (written) drop_unread_nodes(written->program);
  return written;
}

}  // namespace plait
