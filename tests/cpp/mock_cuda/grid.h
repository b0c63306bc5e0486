// Runs a launch's blocks, one after another, on the thread that launches them.
#pragma once

#include <span>

#include "timeline.h"

namespace mock {

// The shim declares these two as well.
struct Kernel {
  void (*run)(const void* argument);
  uint64_t argument_bytes;
  unsigned max_threads;
};

struct Place {
  std::array<unsigned, 3> thread, block, threads, blocks;
};

struct Grid {
  std::string name;
  Kernel kernel;
  const void* argument;
  unsigned blocks;
  unsigned threads;
  // Whether the kernel has a barrier or a shuffle.
  bool cooperates;
  std::span<char> shared_memory;
  StreamId stream;
};

void run(const Grid& grid);

}  // namespace mock
