#include "runtime/comm/gpu_links.h"

#include <c10/util/thread_name.h>

#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/comm/packet.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

// What one device sends and receives in one collective.
struct Buffers {
  at::Tensor sent;
  at::Tensor received;
  // By device: the bytes to and from it, and the element at which its next piece starts.
  Shape sent_bytes;
  Shape received_bytes;
  Shape next;
  c10::intrusive_ptr<c10d::Work> work;

  Buffers() = default;

  // Packs the pieces that devices of other processes need, and makes room for theirs.
  Buffers(const ExchangePlan::Role& role, const Topology& topology, const at::Tensor& source)
      : sent_bytes(topology.device_count()), received_bytes(topology.device_count()) {
    const int64_t width = source.element_size();
    for (const auto& [target, piece] : role.sends) sent_bytes[target] += piece.elements() * width;
    for (const Piece& piece : role.pieces) {
      for (const int64_t peer : piece.peers)
        received_bytes[peer] += topology.is_local(peer) ? 0 : piece.elements() * width;
    }
    int64_t elements = 0;
    for (const int64_t bytes : received_bytes) next.push_back(std::exchange(elements, elements + bytes / width));
    received = source.new_empty({elements});
    sent = source.new_empty({std::reduce(sent_bytes.begin(), sent_bytes.end()) / width});
    elements = 0;
    for (const auto& [target, piece] : role.sends) {
      const at::Tensor part = source_part(source, piece).tensor();
      sent.narrow(0, std::exchange(elements, elements + part.numel()), part.numel()).view(part.sizes()).copy_(part);
    }
  }
};

class AllToAll final : public Communicator {
 public:
  AllToAll(const std::vector<c10d::Backend*>& backends, int exchange_count, const Topology& topology,
           Rendezvous& rendezvous)
      : backends_(backends),
        topology_(topology),
        rendezvous_(rendezvous),
        buffers_(exchange_count * topology.local_count),
        senders_(exchange_count) {}

  // A thread that takes GPU memory may wait for another GPU's kernels, and so for a collective that has begun. The
  // process's devices therefore begin it together, and none takes memory in between.
  void start(const Exchange& exchange, const at::Tensor& source, const Mark& /*made*/) override {
    const auto meet = [&, &senders = senders_[exchange.index]](int64_t round) {
      ++senders;
      rendezvous_.wake();
      rendezvous_.wait_until([&] { return senders >= round * topology_.local_count; });
    };
    Buffers& own = buffers_of(exchange) = Buffers(exchange.role(), topology_, source);
    at::Tensor sent = own.sent.view(at::kByte);
    at::Tensor received = own.received.view(at::kByte);
    meet(1);
    own.work = backends_[exchange.device - topology_.first_device()]->alltoall_base(
        received, sent, own.received_bytes, own.sent_bytes);
    meet(2);
  }

  void begin(const Exchange& exchange) override {
    const Buffers& own = buffers_of(exchange);
    own.work->wait();  // only the current stream waits
    for (const at::Tensor& tensor : {own.sent, own.received})
      exchange.stream.borrow(tensor, exchange.stream, nullptr);
  }

  Window part(const Exchange& exchange, int64_t peer, const Piece& /*piece*/, c10::IntArrayRef sizes,
              std::list<at::Tensor>& arrived) override {
    Buffers& own = buffers_of(exchange);
    const int64_t elements = c10::multiply_integers(sizes);
    return Window::all_of(arrived.emplace_back(
        own.received.narrow(0, std::exchange(own.next[peer], own.next[peer] + elements), elements).view(sizes)));
  }

  void done(const Exchange& exchange) override { buffers_of(exchange) = {}; }

 private:
  Buffers& buffers_of(const Exchange& exchange) {
    return buffers_[exchange.index * topology_.local_count + exchange.device - topology_.first_device()];
  }

  const std::vector<c10d::Backend*>& backends_;
  Topology topology_;
  Rendezvous& rendezvous_;
  std::vector<Buffers> buffers_;
  // By collective: counts the devices that are about to send, and those that have.
  std::vector<std::atomic<int64_t>> senders_;
};

}  // namespace

GpuLinks::GpuLinks(std::vector<c10::intrusive_ptr<c10d::Backend>> backends, Peers& peers) : peers_(peers) {
  for (auto& backend : backends) backends_.push_back(backend.release());
  std::thread([this] { watch(); }).detach();
}

std::unique_ptr<Communicator> GpuLinks::communicator(int exchange_count, const Topology& topology,
                                                     Rendezvous& rendezvous) const {
  return std::make_unique<AllToAll>(backends_, exchange_count, topology, rendezvous);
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
