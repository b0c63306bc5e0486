#include "compiler/ops/op_info.h"

#include <algorithm>

#include "base/message.h"
#include "compiler/ops/families.h"

namespace plait {
namespace {

bool has_an_empty_tile(const Tiling& tiling) {
  return std::ranges::any_of(tiling, [](const SubDim& sub_dim) {
    const int64_t tiles = tile_count(sub_dim.axes);
    return tile_range(sub_dim.size, tiles, tiles - 1).size() == 0;
  });
}

bool fits_a_body(DType dtype) {
  return accumulation_type(dtype) == DType::float32 || dtype == DType::boolean ||
         (dtype >= DType::uint8 && dtype <= DType::int64);
}

// Otherwise an op with `out=` computes in a dtype that its result does not show.
bool has_one_floating_dtype(const Op& op) {
  const DType dtype = op.result().type.dtype;
  return is_floating(dtype) && !op.operands().empty() &&
         std::ranges::all_of(op.operands(), [&](const Slot& tensor) { return tensor.type.dtype == dtype; });
}

}  // namespace

void OpTable::add(const Names& families, const RuleMaker& rule, const Decomposition& decomposition) {
  for (const std::string& family : families) PLAIT_ASSERT(!entries_[family].rule, family, " has two rules");
  set(families, &OpInfo::rule, rule);
  set(families, &OpInfo::decomposition, decomposition);
}

const OpInfo& OpTable::operator[](std::string_view family) const {
  static const OpInfo unknown;
  const auto entry = entries_.find(std::string(family));
  return entry != entries_.end() ? entry->second : unknown;
}

const OpInfo& op_info(std::string_view family) {
  static const OpTable& table = *new OpTable([] {
    OpTable all;
    for (const auto add :
         {rules::add_pointwise, rules::add_arithmetic, rules::add_activations, rules::add_optimizers,
          rules::add_views, rules::add_reductions, rules::add_matmul, rules::add_rows, rules::add_indexing,
          rules::add_losses, rules::add_softmax, rules::add_norms, rules::add_convolution, rules::add_attention}) {
      add(all);
    }
    return all;
  }());
  return table[family];
}

std::optional<Rule> rule_for(const Op& op) {
  const RuleMaker& make = op_info(op.family()).rule;
  if (!make) return op.node().call->pointwise ? rules::pointwise(op) : std::nullopt;
  std::optional<Rule> rule = make(op);
  // What a tensor held before it was updated in place would count once a device in a partial reduction.
  for (int slot = 0; rule && slot < std::ssize(op.node().operands); ++slot) {
    if (!op.node().call->writes(slot)) continue;
    for (int factor = 0; factor < std::ssize(rule->factors); ++factor) {
      Split& split = rule->factors[factor].split;
      if (split != Split::by_decomposing && !rule->has_factor(slot, factor)) split = Split::never;
    }
  }
  return rule;
}

bool is_lifted(std::string_view family, const std::string& argument, bool pointwise) {
  return pointwise ? argument != "exponent" : std::ranges::count(op_info(family).lifted, argument) > 0;
}

bool can_be_undone(const Op& op) {
  if (!op.node().call->writes(0)) return false;
  const auto& writes_few = op_info(op.family()).writes_few;
  return writes_few && writes_few(op);
}

std::optional<Fusible> fusible(const Op& op) {
  const FusionRule& rule = op_info(op.family()).fusion;
  if (!rule.write || !op.result()) return std::nullopt;
  for (const Argument& argument : op.node().call->arguments) {
    const auto* lifted = std::get_if<Lifted>(&argument.value);
    if (std::holds_alternative<Fresh>(argument.value) && !has_one_floating_dtype(op)) return std::nullopt;
    if (lifted != nullptr && is_complex(lifted->dtype)) return std::nullopt;
  }
  for (const Slot& tensor : op.operands_and_results()) {
    if (!fits_a_body(tensor.type.dtype) || tensor.type.bytes() == 0) return std::nullopt;
  }
  std::optional<Fusible> found = rule.fusible(op);
  if (!found) return std::nullopt;
  if (found->domain < 0) found->domain = op.result().index;
  if (found->computes_in == DType::absent) found->computes_in = op.result().type.dtype;
  // A device with no columns of one tensor may still have to compute another.
  for (const Slot& tensor : op.operands_and_results()) {
    if (std::ranges::count(found->per_row, tensor.index) == 0 &&
        has_an_empty_tile(width_of(op.value(tensor)).tiling))
      return std::nullopt;
  }
  return found;
}

}  // namespace plait
