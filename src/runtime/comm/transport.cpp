#include "runtime/comm/transport.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <thread>

#include "runtime/pieces.h"

namespace plait {
namespace {

// Longer than the usual lag between two devices, and short beside a scheduler's time slice.
constexpr std::chrono::microseconds kSpinTime{500};

}  // namespace

Transport::Transport(int exchange_count, const Reach& reach)
    : reach_(reach), offers_(exchange_count * reach.topology.local_count) {}

template <typename Condition>
void Transport::wait_until(Condition condition) {
  const auto is_over = [&] { return condition() || aborted_; };
  if (reach_.spin && !is_over()) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!is_over() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }
  if (!is_over()) {
    if (reach_.peers != nullptr) reach_.peers->flush();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, is_over);
  }
  if (!condition()) throw Aborted();
}

void Transport::wake() {
  {
    const std::scoped_lock lock(mutex_);
  }
  changed_.notify_all();
}

void Transport::abort() {
  aborted_ = true;
  wake();
}

void Transport::barrier(const std::function<void()>& decide) {
  if (++arrived_ == reach_.topology.local_count) {
    decide();
    decided_ = true;
    wake();
  }
  wait_until([&] { return decided_.load(); });
}

Transport::Offer& Transport::offer_of(int index, int64_t device) {
  return offers_[index * reach_.topology.local_count + device - reach_.topology.first_device()];
}

// A thread that takes GPU memory may wait for another GPU's kernels, and so for a collective that has begun. The
// process's devices therefore begin it together, and none takes memory in between.
void Transport::ship(int index, const ExchangePlan::Role& role, int64_t device, const at::Tensor& source) {
  const Topology& topology = reach_.topology;
  const auto meet = [&, &senders = offer_of(index, topology.first_device()).senders](int64_t round) {
    ++senders;
    wake();
    wait_until([&] { return senders >= round * topology.local_count; });
  };
  Shipment& shipment = offer_of(index, device).shipment = Shipment(role, topology, source);
  meet(1);
  reach_.links->send(shipment, device - topology.first_device());
  meet(2);
}

void Transport::offer(int index, const ExchangePlan& plan, int64_t device, Streams& streams,
                      const at::Tensor& source) {
  const ExchangePlan::Role& role = plan.roles[device];
  Offer& own = offer_of(index, device);
  own.made = streams.mark();
  if (role.readers > 0) {
    own.shard = source;
    own.readers = role.readers;
    own.ready = true;
    wake();
  }
  if (plan.crosses_processes && reach_.links != nullptr) return ship(index, role, device, source);
  for (const auto& [target, piece] : role.sends) {
    reach_.peers->post(reach_.topology.process_of(target),
                       {Channel::exchange, {reach_.number, index, device, target}},
                       source_part(source, piece).tensor().cpu(), Peers::Urgency::later);
  }
}

at::Tensor Transport::remote_part(int index, int64_t peer, int64_t device, c10::IntArrayRef sizes) {
  if (reach_.links != nullptr) return offer_of(index, device).shipment.take(peer, sizes);
  return reach_.peers->take(reach_.topology.process_of(peer),
                            {Channel::exchange, {reach_.number, index, peer, device}}, "in a collective");
}

Window Transport::local_part(int index, int64_t peer, const Piece& piece, Streams::Copying& copying) {
  const Offer& offered = offer_of(index, peer);
  wait_until([&] { return offered.ready.load(); });
  copying.read(offered.shard, offered.made);
  return source_part(offered.shard, piece);
}

at::Tensor Transport::receive(int index, const ExchangePlan& plan, int64_t device, Streams& streams,
                              const at::Tensor& source, const Shape* target_shape) {
  const ExchangePlan::Role& role = plan.roles[device];
  const auto is_own = [&](const Piece& piece) { return piece.peers.size() == 1 && piece.peers[0] == device; };
  const bool has_it = role.pieces.size() == 1 && is_own(role.pieces[0]);
  at::Tensor target;
  {
    Offer& own = offer_of(index, device);
    Streams::Copying copying(streams);
    if (own.shipment) own.shipment.arrive(copying);
    if (!has_it && target_shape != nullptr) {
      copying.read(source, own.made);
      target = empty_in_order_of(source, *target_shape);
      if (role.pieces.empty()) target.zero_();
    }
    // What is here already is copied first, which gives the peers time to arrive.
    for (const bool first : {true, false}) {
      for (const Piece& piece : role.pieces) {
        if (has_it || first != is_own(piece)) continue;
        const Window place = target_part(target, piece);
        c10::SmallVector<Window, 4> parts;
        std::list<at::Tensor> arrived;
        for (const int64_t peer : piece.peers) {
          parts.push_back(peer == device                   ? source_part(source, piece)
                          : reach_.topology.is_local(peer) ? local_part(index, peer, piece, copying)
                                                           : Window::all_of(arrived.emplace_back(
                                                                 remote_part(index, peer, device, place.sizes))));
        }
        reduce_into(place, parts, plan.reduction);
      }
    }
    copying.finish(target);
    own.shipment = {};
  }
  for (const int64_t peer : role.neighbours) {
    if (--offer_of(index, peer).readers == 0) offer_of(index, peer).shard.reset();
  }
  return has_it ? reshaped(source_part(source, role.pieces[0]).tensor(), *target_shape) : target;
}

}  // namespace plait
