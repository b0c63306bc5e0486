#pragma once

#include "ir/graph.h"

namespace plait {

// What the compiler must know of the devices.
struct Target {
  // See overlap.h.
  int64_t bucket_bytes = 0;
  // Whether they can run plait::fused.
  bool fuses = true;
  // The digit of a device's id along which devices share their memory. See shared_work.h.
  Axes shared_memory{};

  static Target of(int64_t devices_per_process, bool several_processes, bool has_gpus);
};

// From a recorded graph to the program for all devices, with its collectives and stages. It needs no runtime, and
// its time does not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to
// standard error.
Graph distribute(Graph graph);

// The passes that depend on the devices. Values keep their ids.
Graph finish(Graph program, const Target& target);

inline Graph compile(Graph graph, const Target& target = {}) {
  return finish(distribute(std::move(graph)), target);
}

}  // namespace plait
