// A schedule, with its kernels looked up and its shapes and exchanges worked out for each device.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "compiler/analysis/growth.h"
#include "ir/schedule.h"
#include "runtime/backend.h"
#include "runtime/comm/exchange_plan.h"

namespace plait {

// What the loop over the instructions needs of a node. It lies together, since a small op takes less time than
// fetching those from all over the program would.
struct PreparedNode {
  struct Local {
    std::vector<Shape> result_shapes;
    // A split dimension has no elements here, so the results are empty or the identity of their reduction.
    bool idle = false;
    // The node is another stage's. In an exchange, the device may still have a part to give.
    bool absent = false;
  };
  struct Use {
    ValueId id;
    // The schedule frees it straight afterwards, so the kernel is given the last reference.
    bool is_last = false;
    // For an operand: the op writes to it.
    bool written = false;
    DType dtype = DType::absent;
  };

  // One of the three.
  Kernel kernel;
  std::shared_ptr<const ExchangePlan> exchange;
  bool is_transfer = false;
  int exchange_index = -1;
  // Among those between processes, in the order of their starts.
  int remote_index = -1;
  bool can_be_undone = false;
  c10::SmallVector<Use, 3> operands;
  c10::SmallVector<Use, 1> results;
  // By local device.
  c10::SmallVector<Local, 2> locals;
};

// What one run adds to the metrics.
struct Counts {
  std::map<std::string, int64_t> collectives;
  std::map<std::string, int64_t> gathered_ops;
  std::map<std::string, int64_t> host_ops;
  // By device.
  Shape bytes_received;

  void add(const Counts& other);
};

struct Executable {
  Executable(Schedule schedule, const Topology& topology, const Backend& backend);

  Graph program;
  std::vector<PreparedNode> nodes;
  // The schedule's, with each `free` folded into the node before it.
  std::vector<Instruction> instructions;
  int exchange_count = 0;
  // A hash of the exchanges between processes and of the results that are split over them, or 0 if there
  // are none. Processes whose programs
  // differ only in the rest can run them together.
  uint64_t common_part = 0;
  // Which of the commits a first run takes.
  Instruction::Kind first_commit = Instruction::Kind::commit;
  // By kind of commit and by local device.
  std::map<Instruction::Kind, std::vector<Growth>> growth;
  mutable std::atomic<bool> has_run{false};
  Counts counts;
};

}  // namespace plait
