#include "runtime/transport.h"

#include <algorithm>
#include <chrono>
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
  const auto settled = [&] { return condition() || aborted_; };
  if (reach_.spin && !settled()) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!settled() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }
  if (!settled()) {
    if (reach_.peers != nullptr) reach_.peers->flush();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, settled);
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

void Transport::offer(int index, const ExchangePlan& plan, int64_t device, const at::Tensor& source) {
  const ExchangePlan::Role& role = plan.roles[device];
  for (const auto& [target, piece] : role.sends) {
    reach_.peers->post_later(reach_.topology.process_of(target),
                             {Channel::exchange, {reach_.number, index, device, target}},
                             source_part(source, piece));
  }
  if (role.readers == 0) return;
  Offer& own = offer_of(index, device);
  own.shard = source;
  own.readers = role.readers;
  own.ready = true;
  wake();
}

at::Tensor Transport::part_from(int index, int64_t peer, int64_t device, const Piece& piece) {
  if (!reach_.topology.is_local(peer)) {
    return reach_.peers->take(reach_.topology.process_of(peer),
                              {Channel::exchange, {reach_.number, index, peer, device}}, "in a collective");
  }
  const Offer& offered = offer_of(index, peer);
  wait_until([&] { return offered.ready.load(); });
  return source_part(offered.shard, piece);
}

at::Tensor Transport::receive(int index, const ExchangePlan& plan, int64_t device, const at::Tensor& source,
                              const Shape& target_shape) {
  const ExchangePlan::Role& role = plan.roles[device];
  const auto is_own = [&](const Piece& piece) { return piece.peers.size() == 1 && piece.peers[0] == device; };
  if (role.pieces.size() == 1 && is_own(role.pieces[0]))
    return source_part(source, role.pieces[0]).reshape(target_shape);

  at::Tensor target = empty_in_order_of(source, target_shape);
  if (role.pieces.empty()) target.zero_();
  // What is here already is copied first, which gives the peers time to arrive.
  for (const bool own : {true, false}) {
    for (const Piece& piece : role.pieces) {
      if (own != is_own(piece)) continue;
      c10::SmallVector<at::Tensor, 8> parts;
      for (const int64_t peer : piece.peers) {
        parts.push_back(peer == device ? source_part(source, piece) : part_from(index, peer, device, piece));
      }
      reduce_into(target_part(target, piece), parts, plan.reduction);
    }
  }
  for (const int64_t peer : role.neighbours) {
    if (--offer_of(index, peer).readers == 0) offer_of(index, peer).shard.reset();
  }
  return target;
}

}  // namespace plait
