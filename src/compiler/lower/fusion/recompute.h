#pragma once

#include "compiler/lower/fusion/grouping.h"

namespace plait {

// Gives a fusion group its own copy of the pointwise ops behind one of its operands, where it then reads no more
// and that operand need not be stored. A gated activation's backward then reads the gate alone, and cross-entropy's
// reads the logits and not their float32 log-softmax. No copy keeps more memory alive than the value that it
// spares. `launches` are those of the program.
Graph recompute_cheap_values(const Graph& program, const std::vector<Launch>& launches);

}  // namespace plait
