#include "runtime/comm/transport.h"

#include <c10/util/ScopeExit.h>

#include "runtime/dtype.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

bool is_own(const Exchange& exchange, const Piece& piece) {
  return piece.peers.size() == 1 && piece.peers[0] == exchange.device;
}

// Its target is then a view of its source.
bool has_it_all(const Exchange& exchange) {
  return exchange.role().pieces.size() == 1 && is_own(exchange, exchange.role().pieces[0]);
}

at::Tensor new_target(const Exchange& exchange, const at::Tensor& source, const Shape* shape) {
  return shape == nullptr || has_it_all(exchange)
             ? at::Tensor()
             : empty_in_order_of(exchange.stream, source, *shape, to_torch(exchange.plan.target));
}

}  // namespace

Transport::Transport(int exchange_count, const Reach& reach)
    : reach_(reach),
      rendezvous_(reach.topology.local_count, reach.spin, reach.peers),
      local_(shared_memory(exchange_count, reach.topology, rendezvous_)),
      started_(exchange_count * reach.topology.local_count) {
  if (reach.links != nullptr) {
    remote_ = reach.links->communicator(exchange_count, reach.topology, rendezvous_);
  } else if (reach.peers != nullptr) {
    remote_ = messages(reach.topology, *reach.peers, reach.number);
  }
}

Transport::Started& Transport::started(const Exchange& exchange) {
  return started_[exchange.index * reach_.topology.local_count + exchange.device - reach_.topology.first_device()];
}

void Transport::start(const Exchange& exchange, const at::Tensor& source, const Shape* target_shape) {
  Started& own = started(exchange);
  // A transfer that runs beside the kernels needs its memory from here on.
  if (reach_.topology.platform->is_asynchronous) own.target = new_target(exchange, source, target_shape);
  own.at = exchange.stream.mark();
  local_->start(exchange, source, own.at);
  if (exchange.plan.crosses_processes) remote_->start(exchange, source, own.at);
}

void Transport::fill(const Exchange& exchange, const at::Tensor& source, const at::Tensor& target) {
  const std::vector<Piece>& pieces = exchange.role().pieces;
  if (pieces.empty()) target.zero_();
  // What is here already is copied first, which gives the peers time to arrive.
  for (const bool first : {true, false}) {
    for (const Piece& piece : pieces) {
      if (first != is_own(exchange, piece)) continue;
      const Window place = target_part(target, piece);
      c10::SmallVector<Window, 4> parts;
      std::list<at::Tensor> arrived;
      for (const int64_t peer : piece.peers) {
        parts.push_back(peer == exchange.device ? source_part(source, piece)
                                                : (reach_.topology.is_local(peer) ? local_ : remote_)
                                                      ->part(exchange, peer, piece, place.sizes, arrived));
      }
      reduce_into(place, parts, exchange.plan.collective.reduction);
    }
  }
}

at::Tensor Transport::done(const Exchange& exchange, const at::Tensor& source, const Shape* target_shape) {
  Started own = std::exchange(started(exchange), {});
  if (!own.target.defined()) own.target = new_target(exchange, source, target_shape);
  {
    exchange.stream.begin_transfer(own.at);
    const auto end = c10::make_scope_exit([&] { exchange.stream.end_transfer(own.target.defined()); });
    if (exchange.plan.crosses_processes) remote_->begin(exchange);
    if (own.target.defined()) fill(exchange, source, own.target);
  }
  local_->done(exchange);
  if (exchange.plan.crosses_processes) remote_->done(exchange);
  return has_it_all(exchange) ? reshaped(source_part(source, exchange.role().pieces[0]).tensor(), *target_shape)
                              : own.target;
}

}  // namespace plait
