// What a test may change, while the GPUs are idle.
#pragma once

#include <cstdint>

namespace mock {

struct Settings {
  // plait reads these two once, when it starts.
  int architecture = 90;
  int multiprocessors = 4;
  // Whether 16-bit attention tries cuDNN's kernel before flash attention.
  bool prefers_cudnn = true;
  // As in CUDA builds of PyTorch from 2.13 on, which route it through Python.
  bool bmm_takes_gil = true;
  // If it is not 0, a launch runs only that many of its first blocks and that many of its last.
  int64_t edge_blocks = 0;
};

inline Settings settings;

}  // namespace mock
