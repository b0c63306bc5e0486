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

Transport::Transport(int exchange_count, int64_t device_count, bool spin)
    : device_count_(device_count), spin_(spin), offers_(exchange_count * device_count) {}

template <typename Condition>
void Transport::wait_until(Condition condition) {
  const auto settled = [&] { return condition() || aborted_; };
  if (spin_ && !settled()) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!settled() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }
  if (!settled()) {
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

bool Transport::barrier() {
  const bool last = ++arrived_ == device_count_;
  if (last) wake();
  wait_until([&] { return arrived_ == device_count_; });
  return last;
}

at::Tensor Transport::exchange(int index, const ExchangePlan& plan, int64_t device, const at::Tensor& source,
                               const Shape& target_shape) {
  const ExchangePlan::Role& role = plan.roles[device];
  const auto offer_of = [&](int64_t owner) -> Offer& { return offers_[index * device_count_ + owner]; };
  if (role.readers > 0) {
    Offer& own = offer_of(device);
    own.shard = source;
    own.readers = role.readers;
    own.ready = true;
    wake();
  }
  if (role.peers.empty() && role.pieces.size() == 1 && role.pieces[0].peers.size() == 1) {
    return source_part(source, role.pieces[0]).reshape(target_shape);
  }

  at::Tensor target = empty_in_order_of(source, target_shape);
  if (role.pieces.empty()) target.zero_();
  // What is here already is copied first, which gives the peers time to arrive.
  for (const bool local : {true, false}) {
    for (const Piece& piece : role.pieces) {
      if (local != (piece.peers.size() == 1 && piece.peers[0] == device)) continue;
      c10::SmallVector<at::Tensor, 8> parts;
      for (const int64_t peer : piece.peers) {
        if (peer != device) wait_until([&] { return offer_of(peer).ready.load(); });
        parts.push_back(source_part(peer == device ? source : offer_of(peer).shard, piece));
      }
      reduce_into(target_part(target, piece), parts, plan.reduction);
    }
  }
  for (const int64_t peer : role.peers) {
    if (--offer_of(peer).readers == 0) offer_of(peer).shard.reset();
  }
  return target;
}

}  // namespace plait
