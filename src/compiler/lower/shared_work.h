#pragma once

#include "ir/graph.h"

namespace plait {

enum class Matmuls : uint8_t { all, transposed };

// Devices that share memory need not repeat each other's work. Where several would compute the same large matrix
// product, each computes some of its rows and copies the others. That is no collective of the program: it is
// not counted, and is not done between processes. `local` are the axes along which devices share memory.
// `transposed` are those whose left operand is, as for a weight's gradient.
Graph share_replicated_matmuls(Graph program, const Axes& local, Matmuls which = Matmuls::all);

}  // namespace plait
