#include "compiler/memory/time_split.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "compiler/analysis/cost.h"
#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

int64_t tiles_in(const Tiling& tiling, const Axis& time) {
  int64_t count = 1;
  for (const SubDim& sub_dim : tiling) {
    for (const Axis& axis : sub_dim.axes) count *= axis.base() == time.base() ? axis.size : 1;
  }
  return count;
}

int64_t tiles_in(const std::vector<Tiling>& tilings, const Axis& time) {
  int64_t count = 1;
  for (const Tiling& tiling : tilings) count *= tiles_in(tiling, time);
  return count;
}

// Whether a device's tiles make up its shard, and the largest shard has no empty one.
bool is_regular(const Tiling& tiling, const Axis& time) {
  return std::ranges::all_of(tiling, [&](const SubDim& sub_dim) {
    const int64_t tiles = tile_count(sub_dim.axes);
    const int64_t in_time = tiles_in(Tiling{sub_dim}, time);
    if (in_time == 1 || sub_dim.size % tiles == 0) return true;
    if (in_time == tiles) return tile_range(sub_dim.size, tiles, tiles - 1).size() > 0;
    return sub_dim.axes.back().base() == time.base() && ceil_div(sub_dim.size, tiles / in_time) % in_time == 0;
  });
}

// Otherwise a tile is not split over the devices as a tensor of its own would be.
bool is_even_over_devices(const Tiling& tiling) {
  return std::ranges::all_of(tiling, [](const SubDim& sub_dim) {
    return std::ranges::all_of(sub_dim.axes, &Axis::is_time) ||
           std::ranges::none_of(sub_dim.axes, &Axis::is_time) || sub_dim.size % tile_count(sub_dim.axes) == 0;
  });
}

// Time takes the major part of what a device has. With more tiles than `rows`, each row is cut on its own.
std::optional<Tiling> with_time(const Tiling& tiling, int64_t size, int64_t rows, const Axis& time) {
  Tiling local;
  for (const SubDim& sub_dim : tiling.empty() ? Tiling{{size}} : tiling) {
    const int64_t tiles = tile_count(sub_dim.axes);
    const bool has_rows = local.empty() && sub_dim.size > tiles * rows && sub_dim.size % (tiles * rows) == 0 &&
                          (time.size % rows == 0 || time.size < rows);
    if (has_rows) {
      local = {{tiles * rows, sub_dim.axes}, {sub_dim.size / (tiles * rows)}};
    } else {
      local.push_back(sub_dim);
    }
  }
  Tiling finer;
  Axes left{time};
  for (const SubDim& sub_dim : local) {
    const int64_t tiles = tile_count(sub_dim.axes);
    const int64_t own = ceil_div(sub_dim.size, tiles);
    const bool is_last = &sub_dim == &local.back() || (tile_count(left) < own && sub_dim.size % tiles == 0);
    const int64_t count = is_last ? tile_count(left) : std::gcd(own, tile_count(left));
    const auto parts = split_axes(left, count);
    if (!parts) return std::nullopt;
    if (sub_dim.size % tiles == 0) {
      finer.insert(finer.end(), {{tiles, sub_dim.axes}, {own, parts->first}});
    } else {
      finer.push_back({sub_dim.size, sub_dim.axes + parts->first});
    }
    left = parts->second;
  }
  finer = canonical(finer);
  return is_regular(finer, time) ? std::optional(finer) : std::nullopt;
}

// By row dimension of a body: its factor. Neighbours that every tensor has side by side are one.
std::vector<int> row_factors(const FusionBody& body) {
  std::vector<bool> begins(body.rows.size() + 1);
  for (const FusionBody::Op& op : body.ops) {
    for (const Shape& dims : op.rows) {
      for (size_t i = 0; i < dims.size(); ++i) {
        if (i == 0 || dims[i - 1] + 1 != dims[i]) begins[dims[i]] = true;
        if (i + 1 == dims.size() || dims[i] + 1 != dims[i + 1]) begins[dims[i] + 1] = true;
      }
    }
  }
  std::vector<int> factors(body.rows.size());
  for (size_t r = 1; r < factors.size(); ++r) factors[r] = factors[r - 1] + (begins[r] ? 1 : 0);
  return factors;
}

Rule rule_of_body(const Op& op, const FusionBody& body) {
  Rule rule(op);
  const std::vector<int> factors = row_factors(body);
  for (size_t r = 0; r < factors.size(); ++r) {
    if (factors[r] == std::ssize(rule.factors)) rule.factors.push_back({1, Split::free});
    rule.factors.back().size *= body.rows[r].size;
  }
  // A body that does not care where a row ends can be cut between columns too.
  const int columns = static_cast<int>(rule.factors.size());
  const int64_t width =
      std::ranges::max(body.ops, {}, [](const FusionBody::Op& each) { return each.width.size; }).width.size;
  const bool counts = std::ranges::any_of(body.ops, [](const FusionBody::Op& each) {
    return each.code == ScalarOp::index || each.code == ScalarOp::bernoulli;
  });
  rule.factors.push_back({width, body.by_rows() || counts ? Split::never : Split::free});
  int operand = 0;
  auto result = static_cast<int>(op.node().operands.size());
  for (const FusionBody::Op& each : body.ops) {
    if (each.code != ScalarOp::load && !is_result(each.code)) continue;
    const int slot = each.code == ScalarOp::load ? operand++ : result++;
    if (sums_rows(each.code)) continue;
    for (size_t d = 0; d < each.rows.size(); ++d) {
      DimFactors& dim = rule.dims[slot][d];
      for (const int64_t row : each.rows[d]) {
        if (dim.empty() || dim.back() != factors[row]) dim.push_back(factors[row]);
      }
    }
    if (width > 1 && each.width.size == width && rule.dims[slot].size() > each.rows.size())
      rule.dims[slot].back() = {columns};
    for (int f = 0; each.code == ScalarOp::store && f < std::ssize(rule.factors); ++f) {
      if (!rule.has_factor(slot, f)) rule.factors[f].split = Split::never;
    }
  }
  return rule;
}

// `tilings` are by factor, the columns last, and empty for those that stay as they are.
FusionBody with_rows(FusionBody body, const std::vector<Tiling>& tilings) {
  const std::vector<int> factors = row_factors(body);
  std::vector<SubDim> rows;
  std::vector<Shape> places(factors.size());
  for (size_t r = 0; r < factors.size(); ++r) {
    const Tiling& tiling = tilings[factors[r]];
    if (!tiling.empty() && r > 0 && factors[r - 1] == factors[r]) continue;
    for (const SubDim& part : tiling.empty() ? Tiling{body.rows[r]} : tiling) {
      places[r].push_back(std::ssize(rows));
      rows.push_back(part);
    }
  }
  body.rows = std::move(rows);
  for (FusionBody::Op& op : body.ops) {
    if (!tilings.back().empty() && op.width.size > 1) op.width.tiling = tilings.back();
    for (Shape& dims : op.rows) {
      for (const int64_t row : std::exchange(dims, {}))
        dims.insert(dims.end(), places[row].begin(), places[row].end());
    }
  }
  return body;
}

class Spreader {
 public:
  Spreader(const Graph& program, const std::vector<bool>& allowed, Axis time, const Platform& platform)
      : program_(program),
        allowed_(allowed),
        platform_(platform),
        is_weight_(weight_flags(program)),
        sites_(program.values.size()),
        is_reached_(program.values.size()),
        out_{time, std::vector<std::optional<TiledNode>>(program.nodes.size())} {
    for (int n = 0; n < std::ssize(program.nodes); ++n) {
      for (int slot = 0; allowed[n] && slot < slots(n); ++slot) sites_[value_at(n, slot)].emplace_back(n, slot);
    }
  }

  TimeSplit run(const std::vector<int>& seeds, int64_t batch) {
    for (const int n : seeds) {
      const auto slot = static_cast<int>(program_.nodes[n].operands.size());
      const Value& value = program_.values[value_at(n, slot)];
      if (out_.nodes[n] || !allowed_[n] || value.type.rank() == 0) continue;
      const std::optional<Tiling> rows = with_time(value.sharding.dims[0], value.type.shape[0], batch, out_.time);
      if (!rows) continue;
      Sharding wanted = value.sharding;
      wanted.dims[0] = *rows;
      for (offer(n, slot, wanted); !queue_.empty(); queue_.pop_front()) {
        const auto [id, sharding] = queue_.front();
        for (const auto& [neighbour, place] : sites_[id]) offer(neighbour, place, *sharding);
      }
    }
    return std::move(out_);
  }

 private:
  int slots(int n) const {
    return static_cast<int>(program_.nodes[n].operands.size() + program_.nodes[n].results.size());
  }
  ValueId value_at(int n, int slot) const {
    const Node& node = program_.nodes[n];
    return slot < std::ssize(node.operands) ? node.operands[slot] : node.results[slot - node.operands.size()];
  }

  void offer(int n, int slot, const Sharding& sharding) {
    std::optional<TiledNode>& tiled = out_.nodes[n];
    if (tiled) return;
    tiled = follow(n, slot, sharding);
    for (int other = 0; tiled && other < slots(n); ++other) {
      const ValueId id = value_at(n, other);
      if (is_reached_[id] || is_weight_[id] || !out_.splits(tiled->shardings[other])) continue;
      is_reached_[id] = true;
      queue_.emplace_back(id, &tiled->shardings[other]);
    }
  }

  std::optional<Rule> rule_in_time(const Op& op) const {
    const Node& node = op.node();
    if (node.is(ops::kFused)) {
      const FusionBodies& bodies = ops::bodies_of(*node.call);
      return bodies.size() == 1 ? std::optional(rule_of_body(op, bodies[0])) : std::nullopt;
    }
    if (node.is(ops::kReshard)) {
      const Sharding& from = op.value(op.slot(0)).sharding;
      const Sharding& to = op.value(op.result()).sharding;
      if (from.stage != to.stage || is_common_collective(program_, node)) return std::nullopt;
      Rule rule(op);
      for (int64_t d = 0; d < std::ssize(from.dims); ++d) {
        if (from.dims[d] == to.dims[d]) rule.tie(sites_at(op.operands_and_results(), d));
      }
      return rule;
    }
    if (node.gathered || (op.tensor("query") && op.has("dropout") && platform_.fuses_attention_dropout))
      return std::nullopt;
    // The rows that offsets cut into groups are never split over devices, but a tile can get offsets of its own.
    if (op.tensor("offs") && !op.tensor("bias") && op.slot(0).rank() == 2) {
      Rule rule(op);
      rule.tie(op.slot(1).rank() == 3 ? std::vector{op.slot(0)[0], op.result()[0]}
                                      : std::vector{op.slot(0)[1], op.slot(1)[0]});
      return rule;
    }
    std::optional<Rule> rule = rule_for(op);
    // Attention's two passes must use one kernel, which only a split of the batch leaves as it is.
    for (size_t f = 1; rule && rule->lower != nullptr && f < rule->factors.size(); ++f)
      rule->factors[f].split = Split::never;
    return rule;
  }

  // Where the results are all sums, and larger than the tiles, one pass over the whole operands costs less.
  bool is_worth_it(const Op& op, const TiledNode& tiled) const {
    int64_t balance = 0;
    for (const Slot& tensor : op.operands_and_results()) {
      const bool is_result = tensor.index >= std::ssize(op.node().operands);
      const bool is_split = out_.splits(tiled.shardings[tensor.index]);
      if (is_result && is_split) return true;
      if (tensor && is_result != is_split) balance += (is_split ? 1 : -1) * local_bytes(op.value(tensor));
    }
    return balance >= 0 || op_info(op.family()).flops;
  }

  std::optional<TiledNode> follow(int n, int given_slot, const Sharding& given) const {
    const Node& node = program_.nodes[n];
    const Op op(program_, node);
    const auto value = [&](int slot) -> const Value& { return program_.values[value_at(n, slot)]; };
    const std::optional<Rule> rule = node.results.empty() ? std::nullopt : rule_in_time(op);
    if (!rule) return std::nullopt;
    const auto sharding_of = [&](const DimFactors& dim, const std::vector<Tiling>& tilings) {
      return rule->sharding_of({dim}, tilings).dims[0];
    };
    // By factor: all of them, and those that time splits.
    std::vector<Tiling> tilings(rule->factors.size());
    std::vector<Tiling> timed(rule->factors.size());
    const auto read = [&](const DimFactors& dim, const Tiling& tiling) {
      const std::vector<Tiling> parts = rule->factor_tilings(dim, tiling);
      for (size_t i = 0; i < dim.size(); ++i) {
        if (tiles_in(parts[i], out_.time) > 1) timed[dim[i]] = parts[i];
        tilings[dim[i]] = timed[dim[i]].empty() ? parts[i] : timed[dim[i]];
      }
    };
    for (size_t d = 0; d < given.dims.size(); ++d) {
      read(rule->dims[given_slot][d], given.dims[d]);
      const bool is_timed = tiles_in(given.dims[d], out_.time) > 1;
      if (is_timed && sharding_of(rule->dims[given_slot][d], tilings) != given.dims[d]) return std::nullopt;
    }
    if (tiles_in(timed, out_.time) != out_.time.size) return std::nullopt;
    for (size_t f = 0; f < timed.size(); ++f) {
      if (!timed[f].empty() && rule->factors[f].split != Split::free) return std::nullopt;
    }

    TiledNode tiled{{}, node.call};
    const auto has_time = [&](const DimFactors& dim) {
      return std::ranges::any_of(dim, [&](int factor) { return !timed[factor].empty(); });
    };
    for (int slot = 0; slot < slots(n); ++slot) {
      if (value(slot).per_device) return std::nullopt;
      Sharding& sharding = tiled.shardings.emplace_back(value(slot).sharding);
      for (size_t d = 0; d < rule->dims[slot].size(); ++d) {
        const DimFactors& dim = rule->dims[slot][d];
        read(dim, sharding.dims[d]);
        if (!has_time(dim)) continue;
        sharding.dims[d] = sharding_of(dim, tilings);
        if (!is_regular(sharding.dims[d], out_.time)) return std::nullopt;
        if (op.tensor("offs") && sharding.dims[d].size() > 1) return std::nullopt;
        if (node.is(ops::kReshard) && !is_even_over_devices(sharding.dims[d])) return std::nullopt;
      }
      const int64_t tiles = tiles_in(sharding.dims, out_.time);
      const DType dtype = value(slot).type.dtype;
      if (slot < std::ssize(node.operands) || tiles == out_.time.size || dtype == DType::absent) continue;
      if (tiles > 1 || rule->reduction != Reduction::sum || dtype == DType::boolean) return std::nullopt;
    }
    if (!is_worth_it(op, tiled)) return std::nullopt;

    if (node.is(ops::kFused)) tiled.call = ops::fused({with_rows(ops::bodies_of(*node.call)[0], timed)});
    for (const SizeArgument& argument : rule->size_arguments) {
      if (std::ranges::none_of(argument.dims, has_time)) continue;
      auto call = std::make_shared<Call>(*tiled.call);
      call->set(argument.name, LocalSizes{argument.sizes, rule->sharding_of(argument.dims, tilings)});
      tiled.call = std::move(call);
    }
    return tiled;
  }

  const Graph& program_;
  const std::vector<bool>& allowed_;
  const Platform& platform_;
  const std::vector<bool> is_weight_;
  // By value: the allowed nodes that have it, and in which slot.
  std::vector<std::vector<std::pair<int, int>>> sites_;
  std::vector<bool> is_reached_;
  std::deque<std::pair<ValueId, const Sharding*>> queue_;
  TimeSplit out_;
};

}  // namespace

bool TimeSplit::splits(const Sharding& sharding) const { return tiles_in(sharding.dims, time) > 1; }

TimeSplit split_in_time(const Graph& program, const std::vector<int>& seeds, int64_t batch,
                        const std::vector<bool>& allowed, Axis time, const Platform& platform) {
  return Spreader(program, allowed, time, platform).run(seeds, batch);
}

}  // namespace plait
