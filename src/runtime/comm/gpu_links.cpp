#include "runtime/comm/gpu_links.h"

#include <c10/util/thread_name.h>

#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/comm/packet.h"
#include "runtime/pieces.h"

namespace plait {

Shipment::Shipment(const ExchangePlan::Role& role, const Topology& topology, const at::Tensor& source)
    : sent_bytes_(topology.device_count()), received_bytes_(topology.device_count()) {
  const int64_t width = source.element_size();
  for (const auto& [target, piece] : role.sends) sent_bytes_[target] += piece.elements() * width;
  for (const Piece& piece : role.pieces) {
    for (const int64_t peer : piece.peers)
      received_bytes_[peer] += topology.is_local(peer) ? 0 : piece.elements() * width;
  }
  int64_t elements = 0;
  for (const int64_t bytes : received_bytes_) next_.push_back(std::exchange(elements, elements + bytes / width));
  received_ = source.new_empty({elements});
  sent_ = source.new_empty({std::reduce(sent_bytes_.begin(), sent_bytes_.end()) / width});
  elements = 0;
  for (const auto& [target, piece] : role.sends) {
    const at::Tensor part = source_part(source, piece).tensor();
    sent_.narrow(0, std::exchange(elements, elements + part.numel()), part.numel()).view(part.sizes()).copy_(part);
  }
}

void Shipment::arrive(Streams::Copying& copying) const {
  work_->wait();  // only the current stream waits
  copying.read(sent_, nullptr);
  copying.read(received_, nullptr);
}

at::Tensor Shipment::take(int64_t peer, c10::IntArrayRef sizes) {
  const int64_t elements = c10::multiply_integers(sizes);
  return received_.narrow(0, std::exchange(next_[peer], next_[peer] + elements), elements).view(sizes);
}

GpuLinks::GpuLinks(std::vector<c10::intrusive_ptr<c10d::Backend>> backends, Peers& peers) : peers_(peers) {
  for (auto& backend : backends) backends_.push_back(backend.release());
  std::thread([this] { watch(); }).detach();
}

void GpuLinks::send(Shipment& shipment, int64_t local) const {
  at::Tensor sent = shipment.sent_.view(at::kByte);
  at::Tensor received = shipment.received_.view(at::kByte);
  const auto work = backends_[local]->alltoall_base(received, sent, shipment.received_bytes_, shipment.sent_bytes_);
  shipment.work_ = {work.get(), [work](c10d::Work*) {}};
}

void GpuLinks::note_launch(int64_t number) {
  const std::scoped_lock lock(mutex_);
  unwatched_.push_back(number);
  launched_.notify_one();
}

void GpuLinks::note_finish(int64_t number) {
  for (int64_t peer = 0; peer < peers_.count(); ++peer) {
    if (peer != peers_.rank()) peers_.post(peer, {Channel::finished, {number}}, text_tensor(""));
  }
}

void GpuLinks::close() {
  std::call_once(closed_, [&] {
    // Aborting one may wait for the kernels of another.
    std::vector<std::jthread> threads;
    for (c10d::Backend* backend : backends_) threads.emplace_back([=] { backend->abort(); });
  });
}

// Once every peer has finished an execution, nothing in it can be waiting for them.
void GpuLinks::watch() {
  c10::setThreadName("plait watch");
  try {
    while (true) {
      std::unique_lock lock(mutex_);
      launched_.wait(lock, [&] { return !unwatched_.empty(); });
      const int64_t number = unwatched_.front();
      unwatched_.pop_front();
      lock.unlock();
      for (int64_t peer = 0; peer < peers_.count(); ++peer) {
        if (peer != peers_.rank()) peers_.take(peer, {Channel::finished, {number}}, "in a step");
      }
    }
  } catch (const c10::DistError&) {
    close();
  }
}

}  // namespace plait
