#pragma once

namespace plait {

int usable_cores();
// The threads that ATen's kernels use when this thread calls them. at::set_num_threads would set it for all.
void use_threads(int count);

}  // namespace plait
