#include "runtime/streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace plait {
namespace {

// The host runs ahead of the GPU, and takes memory for each collective that it has begun. This bounds that.
constexpr size_t kMaxFlights = 16;

c10::impl::VirtualGuardImpl gpus() { return {c10::kCUDA}; }

Mark mark_on(const c10::Stream& stream) {
  auto event = std::make_shared<c10::Event>(c10::kCUDA);
  event->record(stream);
  return event;
}

}  // namespace

Streams::Streams(c10::Device place) : place_(place) {
  if (place.is_cpu()) return;
  kernels_ = gpus().getNewStream(place);
  copies_ = gpus().getNewStream(place);
}

at::Tensor Streams::upload(const at::Tensor& host) const {
  if (!kernels_ || !copies_) return host;
  const c10::StreamGuard on_copies(*copies_);
  at::Tensor tensor = host.to(place_);
  gpus().recordDataPtrOnStream(tensor.storage().data_ptr(), *kernels_);
  return tensor;
}

void Streams::adopt_this_thread() const {
  if (!kernels_) return;
  gpus().setDevice(place_);
  gpus().exchangeStream(*kernels_);
}

Mark Streams::mark() const { return kernels_ ? mark_on(*kernels_) : nullptr; }

void Streams::drain() {
  if (!kernels_ || !copies_) return;
  kernels_->synchronize();
  copies_->synchronize();
  flights_.clear();
}

c10::Stream Streams::copy_stream_on(c10::Device gpu) {
  if (!reading_.contains(gpu.index())) {
    gpus().exchangeStream(reading_.emplace(gpu.index(), gpus().getNewStream(gpu)).first->second);
  }
  return reading_.at(gpu.index());
}

Streams::Copying::Copying(Streams& streams) : streams_(streams) {
  if (streams.copies_) gpus().exchangeStream(*streams.copies_);
}

Streams::Copying::~Copying() {
  if (streams_.kernels_) gpus().exchangeStream(*streams_.kernels_);
  // After an exception, what was read is held until the streams are drained.
  if (!held_.empty()) streams_.flights_.push_back({nullptr, std::move(held_)});
}

void Streams::Copying::read(const at::Tensor& tensor, const Mark& ready) {
  if (!streams_.copies_) return;
  held_.push_back(tensor);
  if (!ready) return;
  ready->block(*streams_.copies_);
  if (tensor.device() != streams_.place_) ready->block(streams_.copy_stream_on(tensor.device()));
}

void Streams::Copying::finish(const at::Tensor& result) {
  if (!streams_.kernels_ || !streams_.copies_) return;
  const Mark done = mark_on(*streams_.copies_);
  if (result.defined()) {
    done->block(*streams_.kernels_);
    gpus().recordDataPtrOnStream(result.storage().data_ptr(), *streams_.kernels_);
  }
  std::deque<Flight>& flights = streams_.flights_;
  flights.push_back({done, std::exchange(held_, {})});
  if (flights.size() > kMaxFlights) flights.front().done->synchronize();
  while (!flights.empty() && flights.front().done->query()) flights.pop_front();
}

}  // namespace plait
