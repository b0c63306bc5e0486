// Records and compiles steps without running them, and then puts every tensor back as it was.
#pragma once

#include <unordered_map>

#include "device/launch/flush.h"

namespace plait {

// What a sync, or a read, would have launched.
struct PlannedProgram {
  Graph recorded;
  // What `distribute` makes of it.
  Graph program;
  // By input.
  std::vector<bool> donated;
  std::vector<LazyPtr> inputs;
};

// The engine has one while it does a dry run. All of it needs the engine's mutex.
class DryRun {
 public:
  DryRun(const Trace& trace, uint64_t last_serial);

  bool has_made(const Cell& cell) const { return cell.number >= first_cell_; }
  // Before a cell is read or changed.
  void remember(Cell& cell);
  // For an op that is being recorded. One that has no line of its own is on autograd's thread, and gets the module
  // of the forward op that it differentiates.
  ModuleName current_module(bool has_line);
  void enter_module(std::string name) { module_ = intern_module(std::move(name)); }

  // In place of a full flush. The trace keeps its entries, so that what depends on no parameter can still be
  // computed.
  std::unique_ptr<Flush> flush(Trace& trace);
  // `graph` is the flush's, with any shardings that were chosen for it. Unless the flush `runs`, its outputs get
  // the constraints that they would have had.
  void add(const Flush& flush, Graph graph, bool runs);

  // Undoes it all. What it computed has no value from then on.
  std::vector<PlannedProgram> end(Trace& trace);

 private:
  struct Before {
    c10::weak_intrusive_ptr<Cell> cell;
    Content content;
    std::vector<std::pair<Key, ConstraintPtr>> view_annotations;
  };

  uint64_t first_serial_;
  uint64_t first_cell_;
  uint64_t next_to_flush_ = 0;
  std::vector<Write> earlier_writes_;
  std::unordered_map<const Cell*, Before> before_;
  std::vector<LazyPtr> placed_;
  ModuleName module_ = ModuleName::unknown;
  // By autograd's number for a node.
  std::unordered_map<uint64_t, ModuleName> forward_modules_;
  std::vector<PlannedProgram> programs_;
};

}  // namespace plait
