// Compiled programs by graph.
#pragma once

#include <map>

#include "compiler/autoshard/choose.h"
#include "compiler/spmd/separate.h"
#include "device/launch/residents.h"

namespace plait {

struct Program {
  std::shared_ptr<const Executable> executable;
  // Only if each process has data of its own.
  std::shared_ptr<const std::vector<Witness>> witnesses;
  // It fits only if the tensors that it does not read go to the host.
  bool offloads_idle = false;
  // Why it must not run, if it does not fit.
  std::string refusal{};
  std::optional<int> refused_from{};
};

class ProgramCache {
 public:
  ProgramCache(const Topology& topology, const Backend& backend) : topology_(topology), backend_(backend) {}

  // `by_all` if every process is to run the flush. Only then can shardings be chosen for it.
  // The program depends only on the flush, the limits and the settings, and not on what the cache holds.
  Program get(const Flush& flush, bool by_all, const MemoryLimits& limits);
  // The flush's graph, with any shardings that are chosen automatically.
  Graph graph_of(const Flush& flush, bool by_all = true) const;
  void choose_shardings(AutoSharding options);
  void round_partials(bool rounds);
  void separate_processes();
  // A hash of all that decides a program, apart from its flush.
  uint64_t settings() const;

  int64_t compiles = 0;

 private:
  // The graphs that start and end with the same ops on the same lines, and have the same phases, are taken to be
  // versions of one step. The lines alone would not do, since all of a library's loop is one line of the user's.
  using Step = std::tuple<Location, std::string, Location, std::string, DType, unsigned>;
  struct Versions {
    int count = 0;
    Graph last;
  };

  struct Compiled {
    Program program;
    // If no cap shaped it: its order, and the memory that it needs when those inputs are donated.
    std::vector<Instruction> order{};
    std::vector<bool> donated{};
    int64_t bytes = 0;
  };

  Separated prepare(Graph graph, const Flush& flush, bool by_all) const;
  void watch_for_recompiling(const Graph& graph);

  Topology topology_;
  const Backend& backend_;
  std::optional<AutoSharding> automatic_;
  bool rounds_partials_ = false;
  bool separates_ = false;
  // The cost of a program is its nodes, for every device and once more: some hundred megabytes in all.
  static constexpr size_t kCapacity = 600'000;
  Cache<std::shared_ptr<Compiled>> programs_{kCapacity};
  std::map<Step, Versions> steps_;
  bool warned_ = false;
};

}  // namespace plait
