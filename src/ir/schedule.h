// A program with the order of everything that happens as it runs. The executor follows it, and estimates read it.
#pragma once

#include "ir/graph.h"

namespace plait {

struct Instruction {
  enum class Kind : uint8_t {
    // A node's kernel, or its view.
    compute,
    // The source of a collective or of a transfer is handed over, and then its result is waited for.
    start,
    done,
    // What has been started for other processes leaves as one bucket.
    send,
    // A plait::check node. It may only note a bad index, which then fails the step at its commit.
    check,
    // Until every device has got here, the inputs stay as they are and the step can be undone. A program's first
    // run,
    // in which any kernel may yet refuse its arguments, waits for `late_commit` if there is one.
    commit,
    late_commit,
    // No later instruction reads the value. The kernel just before may overwrite it.
    free,
  };

  Kind kind;
  // A node, or for `free` a value.
  int subject = -1;
};

struct Schedule {
  // Its nodes are in the order of their `compute`, `done` and `check` instructions.
  Graph graph;
  std::vector<Instruction> order;
};

// The graph, and then one line of instructions such as "start 1; compute 0; free %0; done 1".
std::string to_string(const Schedule& schedule);
std::string to_string(const std::vector<Instruction>& order);

}  // namespace plait
