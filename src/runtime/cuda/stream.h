// One device's queues on a GPU: a stream for its kernels, and one for uploads and for copies between devices, which
// waits only for the data that it reads. The host waits for neither.
//
// It uses PyTorch's device-neutral streams and events, so plait needs no CUDA header or library to build.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "runtime/cuda/driver.h"
#include "runtime/stream.h"

namespace plait::cuda {

class CudaStream final : public Stream {
 public:
  explicit CudaStream(c10::Device place);

  at::Tensor upload_now(const at::Tensor& host) override;
  at::Tensor offload_now(const at::Tensor& tensor) override;
  void release_finished() override;
  void adopt_this_thread() override;
  at::Tensor empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) override;
  at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype) override;
  at::Tensor upload(c10::IntArrayRef sizes, c10::ScalarType dtype,
                    c10::function_ref<void(const at::Tensor&)> fill) override;
  void check_room(int64_t bytes) override;
  Transfer offload(const at::Tensor& tensor, const at::Tensor& spare) override;
  Transfer reload(const at::Tensor& host) override;
  void wait_for(const Mark& mark) override { mark->block(kernels_); }
  Mark mark() override;
  Mark finish() override;
  std::optional<BadIndex> verdict() override;
  void begin_transfer(const Mark& after) override;
  void end_transfer(bool is_needed) override;
  void borrow(const at::Tensor& tensor, Stream& owner, const Mark& ready) override;
  void reclaim() override { reclaim(0); }

  Gpu& gpu() const { return gpu_; }
  void launch(Function function, int64_t blocks, int threads, const Shape& arguments) const;
  // At least that many words that are 0, and that each kernel must leave so.
  void* counters(int64_t count);
  // `launch_check` is given two words of the host's memory. Its kernel sets the first if it finds a bad index, and
  // the second to that index.
  void check(const Node& node, c10::function_ref<void(void*)> launch_check);

 private:
  struct Loan {
    at::Tensor tensor;
    Mark returned;
  };

  Transfer copy_on(std::optional<c10::Stream>& queue, const at::Tensor& target, const at::Tensor& source);
  c10::Stream copy_stream_on(c10::Device gpu);
  // Until at most that many tensors are lent.
  void reclaim(size_t left);

  Gpu& gpu_;
  c10::Stream kernels_;
  c10::Stream copies_;
  // For offloading, one each way, from the first use on.
  std::optional<c10::Stream> to_host_;
  std::optional<c10::Stream> from_host_;
  // The end of the last step, if that may have offloaded.
  Mark last_step_;
  // By GPU. PyTorch runs a copy between two GPUs on the source's current stream.
  std::map<c10::DeviceIndex, c10::Stream> reading_;
  // What the present transfer reads.
  std::vector<std::pair<at::Tensor, CudaStream*>> borrowed_;
  std::mutex mutex_;
  std::deque<Loan> loans_;
  at::Tensor counters_;
  // Since the last verdict, with the pages of their words.
  std::vector<const Node*> checks_;
  std::vector<at::Tensor> verdicts_;
  Mark checked_;
};

}  // namespace plait::cuda
