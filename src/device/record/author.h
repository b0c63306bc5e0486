#pragma once

// Threads share one trace, but an op's failure belongs to the thread that called it.

#include <cstdint>

namespace plait {

// PyTorch's number for a thread.
using Author = uint64_t;

// In a backward pass, the thread that called the forward op.
Author current_author();
bool has_ended(Author author);

}  // namespace plait
