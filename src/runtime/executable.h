// A compiled program, with its kernels looked up and its shapes and exchanges worked out for each device.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "runtime/comm/exchange_plan.h"
#include "runtime/kernel.h"

namespace plait {

struct Step {
  struct Local {
    std::vector<Shape> result_shapes;
    // A split dimension has no elements here, so the results are empty or the identity of their reduction.
    bool idle = false;
    // The node is another stage's. In an exchange, the device may still have a part to give.
    bool absent = false;
  };

  // One of the two.
  Kernel kernel;
  std::shared_ptr<const ExchangePlan> exchange;
  int exchange_index = -1;
  // The steps whose sources are offered just before this one runs. It may be one of them.
  std::vector<int> offers;
  // After them, what has been offered to other processes is sent as one bucket.
  bool flushes = false;

  // What the loop over the steps needs of the node. It lies here, since a small op takes less time than fetching
  // those from all over the program would.
  struct Use {
    ValueId id;
    // No later step reads it.
    bool is_last = false;
    // For an operand: the op writes to it.
    bool written = false;
    DType dtype = DType::absent;
  };
  c10::SmallVector<Use, 3> operands;
  c10::SmallVector<Use, 1> results;
  // By local device.
  c10::SmallVector<Local, 2> locals;
};

// What one run adds to the metrics.
struct Counts {
  std::map<std::string, int64_t> collectives;
  std::map<std::string, int64_t> gathered_ops;
  // By device.
  Shape bytes_received;

  void add(const Counts& other);
};

struct Executable {
  Executable(Graph compiled, const Topology& topology);

  Graph program;
  // One a node.
  std::vector<Step> steps;
  int exchange_count = 0;
  // The step after the last one that can refuse its data. Until every device has got there, the inputs are kept
  // as they were.
  size_t commit_point = 0;
  // For the first run, in which any kernel may yet refuse its arguments: as late as leaves the weights unwritten.
  size_t first_commit_point = 0;
  mutable std::atomic<bool> has_run{false};
  Counts counts;
};

}  // namespace plait
