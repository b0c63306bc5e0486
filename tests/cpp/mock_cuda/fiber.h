// A stack of its own for one thread of a block. Only the first switch to it makes a system call.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "journal.h"

namespace mock {

class Fiber {
 public:
  // `body` never returns. The number staggers the stacks, which would otherwise share a few lines of the cache.
  Fiber(void (*body)(), size_t number)
      : stack_(
            mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
        start_(std::make_unique<ucontext_t>()) {
    if (stack_ == MAP_FAILED || mprotect(stack_, getpagesize(), PROT_NONE) != 0) fail("no memory for a stack");
    getcontext(start_.get());
    start_->uc_stack.ss_sp = stack_;
    start_->uc_stack.ss_size = kStackBytes - number % 64 * 320;
    makecontext(start_.get(), body, 0);
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber() { munmap(stack_, kStackBytes); }

  // Returns when the fiber yields.
  [[gnu::noinline]] void resume() {
    if (__builtin_setjmp(outside_.data()) != 0) return;
    if (!std::exchange(has_started_, true)) setcontext(start_.get());
    jump(inside_);
  }

  [[gnu::noinline]] void yield() {
    if (__builtin_setjmp(inside_.data()) == 0) jump(outside_);
  }

 private:
  using Registers = std::array<void*, 5>;
  static constexpr size_t kStackBytes = 256 << 10;

  // It may not be in the function that saves the registers.
  [[gnu::noinline, noreturn]] static void jump(Registers& target) { __builtin_longjmp(target.data(), 1); }

  Registers inside_{};
  Registers outside_{};
  bool has_started_ = false;
  void* stack_;
  std::unique_ptr<ucontext_t> start_;
};

}  // namespace mock
