#include "runtime/comm/communicator.h"

#include <chrono>
#include <thread>

#include "runtime/pieces.h"

namespace plait {
namespace {

// Longer than the usual lag between two devices, and short beside a scheduler's time slice.
constexpr std::chrono::microseconds kSpinTime{500};

class SharedMemory final : public Communicator {
 public:
  SharedMemory(int exchange_count, const Topology& topology, Rendezvous& rendezvous)
      : topology_(topology), rendezvous_(rendezvous), sources_(exchange_count * topology.local_count) {}

  void start(const Exchange& exchange, const at::Tensor& source, const Mark& made) override {
    if (exchange.role().readers == 0) return;
    Source& own = source_of(exchange, exchange.device);
    own.shard = source;
    own.owner = &exchange.stream;
    own.made = made;
    own.readers = exchange.role().readers;
    own.ready = true;
    rendezvous_.wake();
  }

  Window part(const Exchange& exchange, int64_t peer, const Piece& piece, c10::IntArrayRef /*sizes*/,
              std::list<at::Tensor>& /*arrived*/) override {
    const Source& source = source_of(exchange, peer);
    rendezvous_.wait_until([&] { return source.ready.load(); });
    exchange.stream.borrow(source.shard, *source.owner, source.made);
    return source_part(source.shard, piece);
  }

  void done(const Exchange& exchange) override {
    for (const int64_t peer : exchange.role().neighbours) {
      if (Source& source = source_of(exchange, peer); --source.readers == 0) source.shard.reset();
    }
  }

 private:
  struct Source {
    at::Tensor shard;
    Stream* owner = nullptr;
    Mark made;
    std::atomic<int> readers{0};
    std::atomic<bool> ready{false};
  };

  Source& source_of(const Exchange& exchange, int64_t device) {
    return sources_[exchange.index * topology_.local_count + device - topology_.first_device()];
  }

  Topology topology_;
  Rendezvous& rendezvous_;
  std::vector<Source> sources_;
};

class Messages final : public Communicator {
 public:
  Messages(const Topology& topology, Peers& peers, int64_t execution)
      : topology_(topology), peers_(peers), execution_(execution) {}

  void start(const Exchange& exchange, const at::Tensor& source, const Mark& /*made*/) override {
    for (const auto& [target, piece] : exchange.role().sends) {
      peers_.post(topology_.process_of(target), tag(exchange, exchange.device, target),
                  source_part(source, piece).tensor().cpu(), Peers::Urgency::later);
    }
  }

  Window part(const Exchange& exchange, int64_t peer, const Piece& /*piece*/, c10::IntArrayRef sizes,
              std::list<at::Tensor>& arrived) override {
    const int64_t sender = topology_.process_of(peer);
    const at::Tensor& part =
        arrived.emplace_back(peers_.take(sender, tag(exchange, peer, exchange.device), "in a collective"));
    check_arrival(part, sizes, exchange.plan.wire, sender);
    return Window::all_of(part);
  }

 private:
  Tag tag(const Exchange& exchange, int64_t from, int64_t to) const {
    return {Channel::exchange, {execution_, exchange.remote_index, from, to}};
  }

  Topology topology_;
  Peers& peers_;
  int64_t execution_;
};

}  // namespace

void Rendezvous::wait_until(c10::function_ref<bool()> condition) {
  const auto is_over = [&] { return condition() || aborted_; };
  if (spin_ && !is_over()) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!is_over() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }
  if (!is_over()) {
    if (peers_ != nullptr) peers_->flush();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, is_over);
  }
  if (!condition()) throw Aborted();
}

void Rendezvous::wake() {
  {
    const std::scoped_lock lock(mutex_);
  }
  changed_.notify_all();
}

void Rendezvous::abort() {
  aborted_ = true;
  wake();
}

void Rendezvous::barrier(const std::function<void()>& decide) {
  if (++arrived_ == devices_) {
    decide();
    decided_ = true;
    wake();
  }
  wait_until([&] { return decided_.load(); });
}

std::unique_ptr<Communicator> shared_memory(int exchange_count, const Topology& topology, Rendezvous& rendezvous) {
  return std::make_unique<SharedMemory>(exchange_count, topology, rendezvous);
}

std::unique_ptr<Communicator> messages(const Topology& topology, Peers& peers, int64_t execution) {
  return std::make_unique<Messages>(topology, peers, execution);
}

}  // namespace plait
