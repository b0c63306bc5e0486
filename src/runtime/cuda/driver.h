// CUDA's driver and its compiler NVRTC, which are loaded when they are first needed.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

namespace plait::cuda {

using Function = void*;

// A kernel with one argument, a struct of 64-bit words. Its text includes no header, and follows kernels' prelude.
struct Source {
  std::string name;
  std::string text;
};

class Gpu {
 public:
  // It lives for ever.
  static Gpu& at(int index);

  // Such as 90.
  int architecture() const { return architecture_; }
  int multiprocessors() const { return multiprocessors_; }

  void make_current() const;
  // For a thread on which it is current. Compiles the kernel, unless this process or the cache on disk has it.
  Function function(const Source& source);
  // How many blocks of the kernel a multiprocessor can hold at once.
  static int resident_blocks(Function function, int threads);

 private:
  explicit Gpu(int index);

  void* context_ = nullptr;
  int architecture_ = 0;
  int multiprocessors_ = 0;
  std::mutex mutex_;
  std::unordered_map<std::string, Function> functions_;
};

void launch(Function function, int64_t blocks, int threads, void* stream, const int64_t* arguments);

}  // namespace plait::cuda
