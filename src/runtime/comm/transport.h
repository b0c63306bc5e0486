// Runs the collectives of one execution: each device fills its target with pieces, by the communicator that reaches
// their holders.
#pragma once

#include "runtime/comm/gpu_links.h"

namespace plait {

// What an execution's devices need to know of the job.
struct Reach {
  Topology topology;
  // See Rendezvous.
  bool spin = false;
  // Null if the execution is this process's alone. Otherwise every process gives it the same number.
  Peers* peers = nullptr;
  int64_t number = 0;
  // Without these, what GPUs send to other processes goes through the host's memory.
  GpuLinks* links = nullptr;
};

class Transport {
 public:
  Transport(int exchange_count, const Reach& reach);

  const Reach& reach() const { return reach_; }
  Rendezvous& rendezvous() { return rendezvous_; }

  // Every device calls both for each collective, in one order. `done` gives its target shard, if that has a shape.
  void start(const Exchange& exchange, const at::Tensor& source, const Shape* target_shape);
  at::Tensor done(const Exchange& exchange, const at::Tensor& source, const Shape* target_shape);

 private:
  struct Started {
    at::Tensor target;
    Mark at;
  };

  Started& started(const Exchange& exchange);
  void fill(const Exchange& exchange, const at::Tensor& source, const at::Tensor& target);

  Reach reach_;
  Rendezvous rendezvous_;
  std::unique_ptr<Communicator> local_;
  std::unique_ptr<Communicator> remote_;
  std::vector<Started> started_;
};

}  // namespace plait
