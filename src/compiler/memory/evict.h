// Recomputation and offloading, chosen tensor by tensor.
#pragma once

#include "compiler/memory/saving.h"
#include "compiler/target.h"

namespace plait {

struct Budget {
  int64_t device;
  int64_t host;
};

struct Evicted : Rewritten {
  // The most that it has had on a device. The schedule's overlap adds to that.
  int64_t peak_bytes = 0;
};

// Goes through the program in order. Whenever a node would pass the budget, it gives up the tensors that cost least
// to get back, for their bytes and for how long they are not needed. Just before a tensor's next reader, the nodes
// that made it run again, or it comes back from the host. With room for two of the three:
//
//   %a = exp(%x); %b = mm(%a, %w); %c = mm(%b, %w); %d = mul(%c, %a)
//
// becomes
//
//   %a = exp(%x); %b = mm(%a, %w); %c = mm(%b, %w); %a2 = exp(%x); %d = mul(%c, %a2)
//
// An input that is offloaded lies on the host from the start, and the output that is its next value ends there, so
// every step finds the state where it needs it. `successors` has those outputs by input, or -1. If nothing more can
// be given up, the result passes the budget.
Evicted evict(const Graph& program, const std::vector<bool>& donated, const std::vector<ValueId>& successors,
              Budget budget, const Cluster& cluster);

}  // namespace plait
