// Compiled programs by graph.
#pragma once

#include <map>

#include "compiler/autoshard/choose.h"
#include "device/launch/flush.h"

namespace plait {

class ProgramCache {
 public:
  ProgramCache(const Topology& topology, const Backend& backend) : topology_(topology), backend_(backend) {}

  // `by_all` if every process is to run the flush. Only then can shardings be chosen for it.
  std::shared_ptr<const Executable> get(const Flush& flush, bool by_all);
  // The flush's graph, with any shardings that are chosen automatically.
  Graph graph_of(const Flush& flush, bool by_all = true) const;
  void choose_shardings(AutoSharding options);
  void round_partials(bool rounds);
  // A hash of all that decides a program, apart from its flush.
  uint64_t settings() const;

  int64_t compiles = 0;

 private:
  // The graphs that start and end on the same lines are taken to be versions of one step.
  struct Versions {
    int count = 0;
    Graph last;
  };

  void watch_for_recompiling(const Graph& graph);

  Topology topology_;
  const Backend& backend_;
  std::optional<AutoSharding> automatic_;
  bool rounds_partials_ = false;
  // The cost of a program is its nodes, for every device and once more: some hundred megabytes in all.
  static constexpr size_t kCapacity = 600'000;
  Cache<std::shared_ptr<const Executable>> programs_{kCapacity};
  std::map<std::pair<Location, Location>, Versions> steps_;
  bool warned_ = false;
};

}  // namespace plait
