#include "compiler/analysis/collectives.h"

namespace plait {

std::vector<ListedCollective> list_collectives(const Graph& program) {
  std::vector<ListedCollective> listed;
  // By value: the entry of the all-reduce whose first half made it.
  std::vector<int> started(program.values.size(), -1);
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    const Node& node = program.nodes[n];
    const Collective* collective = collective_of(node);
    if (collective == nullptr) continue;
    const Traffic traffic = traffic_of(program, node);
    const ValueId result = node.results[0];
    const int first_half = started[node.operands[0]];
    if (collective->half == Collective::Half::gather && first_half >= 0) {
      listed[first_half].result = result;
      listed[first_half].traffic.bytes_received += traffic.bytes_received;
      continue;
    }
    // The parts may go to another stage before they are gathered.
    started[result] = collective->half == Collective::Half::scatter ? static_cast<int>(listed.size()) : first_half;
    if (traffic.kind != Collective::Kind::none || collective->half == Collective::Half::scatter)
      listed.push_back({n, result, traffic});
  }
  return listed;
}

}  // namespace plait
