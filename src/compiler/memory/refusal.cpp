#include "compiler/memory/refusal.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/message.h"
#include "compiler/analysis/estimate.h"
#include "compiler/analysis/footprint.h"

namespace plait {
namespace {

constexpr size_t kShown = 5;

struct Group {
  int64_t bytes = 0;
  size_t count = 0;
  ValueId largest = -1;
  // Those of its bytes that would be there with any batch, since they have the size of a weight.
  int64_t lasting = 0;
};

// The tensors on the device as the node runs, by where they come from.
std::map<std::string, Group> tensors_at(const Graph& program, const Footprint& footprint,
                                        const std::vector<bool>& donated, const Estimate::OfStage& peak) {
  std::vector<bool> is_needed(program.values.size());
  for (const ValueId id : program.outputs) is_needed[footprint.owner[id]] = true;
  for (size_t n = std::max(peak.fullest_node, 0); n < program.nodes.size(); ++n) {
    for (const ValueId id : program.nodes[n].operands) is_needed[footprint.owner[id]] = true;
  }
  std::set<int64_t> weight_sizes;
  for (const Value& value : program.values) {
    if (value.parameter) weight_sizes.insert(product(value.type.shape));
  }
  std::map<std::string, Group> groups;
  const auto add = [&](ValueId id, const std::string& source) {
    const Value& value = program.values[id];
    if (value.on_host || (!value.sharding.stage.is_everywhere() && value.sharding.stage != peak.stage)) return;
    Group& group = groups[source];
    group.bytes += local_bytes(value);
    group.lasting += weight_sizes.contains(product(value.type.shape)) ? local_bytes(value) : 0;
    ++group.count;
    if (group.largest < 0 || local_bytes(value) > local_bytes(program.values[group.largest])) group.largest = id;
  };
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const ValueId id = program.inputs[i];
    if (is_needed[id] || !donated[i])
      add(id, program.values[id].parameter ? "weights" : "state and data from before the step");
  }
  for (int n = 0; n <= peak.fullest_node; ++n) {
    const Node& node = program.nodes[n];
    for (const ValueId id : node.results) {
      if (!is_needed[id]) continue;
      add(id, concat("made in the ", to_string(node.scope.phase), node.scope.phase == Phase::update ? "" : " pass",
                     node.location == Location::unknown ? "" : " at " + to_string(node.location)));
    }
  }
  return groups;
}

}  // namespace

std::string describe_shortfall(const Schedule& schedule, const std::vector<bool>& donated,
                               const MemoryLimits& limits, const Target& target) {
  const Graph& program = schedule.graph;
  const Estimate estimated = estimate(program, schedule.order, donated, target.cluster);
  const Estimate::OfStage& peak = *std::ranges::max_element(estimated.stages, {}, &Estimate::OfStage::most_bytes);
  const int64_t needed = peak.most_bytes + limits.idle;
  const int64_t on_host = estimated.most(&Estimate::OfStage::host_bytes);
  if (needed <= limits.device) {
    return concat("plait: this step does not fit. It needs ", in_units(on_host),
                  " of the host's memory for a device, which is ", in_units(on_host - limits.host),
                  " more than there is. Use more devices, or a host with more memory.");
  }
  std::string text =
      concat("plait: this step does not fit. The smallest plan needs ", in_units(needed), " on a device, which is ",
             in_units(needed - limits.device), " over the cap of ", in_units(limits.device), ".");
  if (on_host > 0)
    text += concat(" It offloads ", in_units(on_host), ", and the host has room for ", in_units(limits.host), ".");

  const Footprint footprint(program, target.platform());
  std::vector<std::pair<int64_t, std::string>> lines;
  if (32 * limits.idle > needed)
    lines.emplace_back(limits.idle,
                       "tensors that this part of the step does not use, such as an optimizer's state");
  int64_t lasting = limits.idle;
  for (const auto& [source, group] : tensors_at(program, footprint, donated, peak)) {
    lasting += group.lasting;
    lines.emplace_back(group.bytes,
                       concat(source, ": ", group.count > 1 ? concat(group.count, " tensors, the largest ") : "",
                              to_string(program.type(group.largest))));
  }
  if (const int n = peak.fullest_node; n >= 0) {
    const Node& node = program.nodes[n];
    lines.emplace_back(footprint.workspace[n] + footprint.allowance[n],
                       concat("the workspace of ", node.call->op, " at ", to_string(node.location)));
    if (node.scope.phase == Phase::update) lasting = needed;
  }
  std::erase_if(lines, [](const auto& line) { return line.first == 0; });
  std::ranges::stable_sort(lines, std::greater<>());
  text += " The largest parts at its peak:";
  for (const auto& [bytes, what] : lines | std::views::take(kShown))
    text += concat("\n  ", in_units(bytes), "  ", what);
  const bool is_forward =
      std::ranges::all_of(program.nodes, [](const Node& node) { return node.scope.phase == Phase::forward; });
  if (is_forward && 2 * peak.output_bytes > needed)
    text +=
        "\nMost of it outlives these ops. If that is for backward, read the loss after backward() and not before.";
  return text + (2 * lasting > needed
                     ? "\nSplit the weights over more devices, let go of tensors that are not needed, use an "
                       "optimizer with less state, or raise memory_cap."
                     : "\nUse a smaller batch or shorter rows, split them over more devices, or raise memory_cap.");
}

}  // namespace plait
