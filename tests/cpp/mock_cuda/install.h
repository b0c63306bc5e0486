// The parts of the mock that PyTorch must be told of.
#pragma once

#include <torch/library.h>

namespace mock {

// The allocators, streams, events and generators, and the ops that only allocate.
void install_device(torch::Library& ops);
void install_attention(torch::Library& ops);
void install_grouped_mm(torch::Library& ops);
// Every op that has no CUDA kernel yet.
void install_other_ops(torch::Library& ops);

}  // namespace mock
