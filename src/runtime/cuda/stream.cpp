#include "runtime/cuda/stream.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <set>

#include "compiler/analysis/in_flight.h"

namespace plait::cuda {
namespace {

// PyTorch keeps pinned memory for ever, so a large weight is not worth any.
constexpr int64_t kMaxPinnedBytes = 256 << 20;
// From this size on, an upload runs beside the kernels that come before it.
constexpr int64_t kOverlappedBytes = 1 << 20;
constexpr int64_t kChecksPerPage = 256;

c10::impl::VirtualGuardImpl gpus() { return {c10::kCUDA}; }

Mark mark_on(const c10::Stream& stream) {
  auto event = std::make_shared<c10::Event>(c10::kCUDA);
  event->record(stream);
  return event;
}

// `pin_memory` would ask PyTorch's accelerator, which is plait itself.
at::Tensor pinned(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return at::detail::empty_generic(sizes, at::getHostAllocator(c10::kCUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
}

// All the memory from the tensor's first element to its last, which one plain copy moves.
at::Tensor span_of(const at::Tensor& tensor) {
  const size_t elements = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
  return tensor.as_strided({static_cast<int64_t>(elements)}, {1});
}

}  // namespace

CudaStream::CudaStream(c10::Device place)
    : Stream(place),
      gpu_(Gpu::at(place.index())),
      kernels_(gpus().getNewStream(place)),
      copies_(gpus().getNewStream(place)) {}

at::Tensor CudaStream::upload_now(const at::Tensor& host) {
  const c10::StreamGuard on_copies(copies_);
  at::Tensor tensor = host.to(place());
  gpus().recordDataPtrOnStream(tensor.storage().data_ptr(), kernels_);
  return tensor;
}

at::Tensor CudaStream::offload_now(const at::Tensor& tensor) {
  const c10::StreamGuard on_copies(copies_);
  const at::Tensor span = span_of(tensor);
  return pinned(span.sizes(), span.scalar_type()).copy_(span).as_strided(tensor.sizes(), tensor.strides());
}

Transfer CudaStream::copy_on(std::optional<c10::Stream>& queue, const at::Tensor& target,
                             const at::Tensor& source) {
  if (!queue) queue = gpus().getNewStream(place());
  mark()->block(*queue);
  const c10::StreamGuard on_queue(*queue);
  target.copy_(span_of(source), /*non_blocking=*/true);
  return {target.as_strided(source.sizes(), source.strides()), mark_on(*queue)};
}

Transfer CudaStream::offload(const at::Tensor& tensor, const at::Tensor& spare) {
  // Pinned memory is reused only once its copies are done, so a step that was queued ahead would need its own.
  if (const Mark last = std::exchange(last_step_, nullptr)) last->synchronize();
  const at::Tensor span = span_of(tensor);
  const bool suits = spare.defined() && span_of(spare).numel() == span.numel();
  return copy_on(to_host_, suits ? span_of(spare) : pinned(span.sizes(), span.scalar_type()), tensor);
}

Transfer CudaStream::reload(const at::Tensor& host) {
  return copy_on(from_host_, empty(span_of(host).sizes(), host.scalar_type()), host);
}

void CudaStream::adopt_this_thread() {
  gpus().setDevice(place());
  gpus().exchangeStream(kernels_);
  gpu_.make_current();
}

at::Tensor CudaStream::empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  return at::empty_strided(sizes, strides, at::device(place()).dtype(dtype));
}

at::Tensor CudaStream::empty(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return at::empty(sizes, at::device(place()).dtype(dtype));
}

at::Tensor CudaStream::upload(c10::IntArrayRef sizes, c10::ScalarType dtype,
                              c10::function_ref<void(const at::Tensor&)> fill) {
  const int64_t bytes = c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(dtype));
  const at::Tensor host =
      bytes > kMaxPinnedBytes ? at::Tensor(at::detail::empty_cpu(sizes, dtype)) : pinned(sizes, dtype);
  fill(host);
  if (bytes > kMaxPinnedBytes) return upload_now(host);
  if (bytes < kOverlappedBytes) return empty(sizes, dtype).copy_(host, /*non_blocking=*/true);
  const c10::StreamGuard on_copies(copies_);
  at::Tensor tensor = empty(sizes, dtype).copy_(host, /*non_blocking=*/true);
  mark_on(copies_)->block(kernels_);
  gpus().recordDataPtrOnStream(tensor.storage().data_ptr(), kernels_);
  return tensor;
}

// In parts, since the tensors that need the room will not lie in one block either.
void CudaStream::check_room(int64_t bytes) {
  std::array<at::Tensor, 16> parts;
  for (at::Tensor& part : parts) part = empty({bytes / std::ssize(parts)}, at::kByte);
}

Mark CudaStream::mark() { return mark_on(kernels_); }

Mark CudaStream::finish() {
  // A step that has failed leaves checks that nobody will ask about.
  verdict();
  reclaim();
  for (const std::optional<c10::Stream>& queue : {std::optional(copies_), to_host_, from_host_}) {
    if (queue) mark_on(*queue)->block(kernels_);
  }
  Mark end = mark();
  if (to_host_) last_step_ = end;
  return end;
}

void CudaStream::check(const Node& node, c10::function_ref<void(void*)> launch_check) {
  const auto place = static_cast<int64_t>(checks_.size());
  if (place == std::ssize(verdicts_) * kChecksPerPage) verdicts_.push_back(pinned({2 * kChecksPerPage}, at::kLong));
  int64_t* words = verdicts_[place / kChecksPerPage].mutable_data_ptr<int64_t>() + 2 * (place % kChecksPerPage);
  words[0] = 0;
  launch_check(words);
  checks_.push_back(&node);
  checked_ = mark();
}

std::optional<BadIndex> CudaStream::verdict() {
  const std::vector<const Node*> checks = std::exchange(checks_, {});
  if (const Mark checked = std::exchange(checked_, nullptr)) checked->synchronize();
  std::optional<BadIndex> first;
  for (int64_t place = 0; place < std::ssize(checks); ++place) {
    const int64_t* words =
        verdicts_[place / kChecksPerPage].const_data_ptr<int64_t>() + 2 * (place % kChecksPerPage);
    if (words[0] != 0 && (!first || checks[place]->origin < first->check->origin))
      first = {checks[place], words[1]};
  }
  return first;
}

c10::Stream CudaStream::copy_stream_on(c10::Device gpu) {
  if (!reading_.contains(gpu.index())) {
    const c10::DeviceGuard stay(place());
    gpus().exchangeStream(reading_.emplace(gpu.index(), gpus().getNewStream(gpu)).first->second);
  }
  return reading_.at(gpu.index());
}

void CudaStream::begin_transfer(const Mark& after) {
  reclaim(kMostLentTensors);
  gpus().exchangeStream(copies_);
  after->block(copies_);
}

void CudaStream::borrow(const at::Tensor& tensor, Stream& owner, const Mark& ready) {
  borrowed_.emplace_back(tensor, &static_cast<CudaStream&>(owner));
  if (!ready) return;
  ready->block(copies_);
  if (tensor.device() != place()) ready->block(copy_stream_on(tensor.device()));
}

void CudaStream::end_transfer(bool is_needed) {
  gpus().exchangeStream(kernels_);
  const Mark done = mark_on(copies_);
  if (is_needed) done->block(kernels_);
  for (auto& [tensor, owner] : std::exchange(borrowed_, {})) {
    if (is_needed && owner == this) continue;
    const std::scoped_lock lock(owner->mutex_);
    owner->loans_.push_back({std::move(tensor), done});
  }
}

void CudaStream::reclaim(size_t left) {
  const std::scoped_lock lock(mutex_);
  const auto lent = [&] {
    std::set<const void*> tensors;
    for (const Loan& loan : loans_) tensors.insert(loan.tensor.storage().unsafeGetStorageImpl());
    return tensors.size();
  };
  for (; !loans_.empty() && (loans_.front().returned->query() || lent() > left); loans_.pop_front())
    loans_.front().returned->block(kernels_);
}

void CudaStream::release_finished() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(loans_, [](const Loan& loan) { return loan.returned->query(); });
}

void CudaStream::launch(Function function, int64_t blocks, int threads, const Shape& arguments) const {
  cuda::launch(function, blocks, threads, kernels_.native_handle(), arguments.data());
}

void* CudaStream::counters(int64_t count) {
  if (!counters_.defined() || counters_.numel() < count)
    counters_ = empty({std::max<int64_t>(2 * count, 1 << 16)}, at::kInt).zero_();
  return counters_.data_ptr();
}

}  // namespace plait::cuda
