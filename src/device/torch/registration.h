#pragma once

namespace plait {

// Makes "plait" a PyTorch device. It then counts as the process's accelerator, which is why loading the library
// does not do this.
void register_device();

}  // namespace plait
