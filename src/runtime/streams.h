// The order of one device's work on a GPU. On a CPU, where work is done when the call returns, all this does
// nothing.
//
// Kernels go to one stream, and copies between devices to another, which waits only for the data that it reads. It
// uses PyTorch's device-neutral streams and events, so plait needs no CUDA header or library to build.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace plait {

// A point on a stream. Null on a CPU.
using Mark = std::shared_ptr<const c10::Event>;

class Streams {
 public:
  explicit Streams(c10::Device place);
  c10::Device place() const { return place_; }

  // From any thread. The tensor is ready when this returns.
  at::Tensor upload(const at::Tensor& host) const;

  // The rest is for the device's thread. From now on its kernels go to this device's stream.
  void adopt_this_thread() const;
  // After the kernels that have been called so far.
  Mark mark() const;
  // Waits until all is done.
  void drain();

  // While it lives, the thread's work goes to the stream for copies.
  class Copying {
   public:
    explicit Copying(Streams& streams);
    ~Copying();
    Copying(const Copying&) = delete;
    Copying& operator=(const Copying&) = delete;

    // Comes before a read of a tensor that another stream has made. The tensor is held until the copies are done,
    // which keeps its memory from being reused or written to.
    void read(const at::Tensor& tensor, const Mark& ready);
    // Later kernels wait for the copies, and may use `result`, which was made in here.
    void finish(const at::Tensor& result);

   private:
    Streams& streams_;
    std::vector<at::Tensor> held_;
  };

 private:
  struct Flight {
    Mark done;
    std::vector<at::Tensor> held;
  };

  c10::Stream copy_stream_on(c10::Device gpu);

  c10::Device place_;
  std::optional<c10::Stream> kernels_;
  std::optional<c10::Stream> copies_;
  // By GPU. PyTorch runs a copy between two GPUs on the source's current stream.
  std::map<c10::DeviceIndex, c10::Stream> reading_;
  std::deque<Flight> flights_;
};

}  // namespace plait
