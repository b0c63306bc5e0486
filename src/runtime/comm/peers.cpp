#include "runtime/comm/peers.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/thread_name.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/message.h"
#include "runtime/comm/packet.h"
#include "runtime/cpu/memory_pool.h"
#include "runtime/dtype.h"
#include "runtime/threads.h"

namespace plait {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kHeartbeat{500};
constexpr milliseconds kPoll{100};
// The backend must never time out by itself: that would close its connections to every peer.
constexpr std::chrono::hours kForEver{24 * 365};

std::atomic<int> interrupts{0};
struct sigaction previous_handler;

}  // namespace

void check_arrival(const at::Tensor& tensor, c10::IntArrayRef sizes, DType dtype, int64_t rank) {
  const TensorType given{tensor.sizes().vec(), from_torch(tensor.scalar_type())};
  const TensorType expected{sizes.vec(), dtype};
  TORCH_CHECK_WITH(DistError, given == expected, "plait: rank ", rank, " sent ", to_string(given), " where ",
                   to_string(expected), " was expected, so the processes are running different programs.");
}

Peers::Peers(c10::intrusive_ptr<c10d::Backend> backend, Patience patience)
    : backend_(backend.release()), patience_(patience), rank_(backend_->getRank()), links_(backend_->getSize()) {
  for (int64_t peer = 0; peer < count(); ++peer) {
    if (peer == rank_) continue;
    for (const auto work : {&Peers::send_to, &Peers::receive_from}) {
      std::thread([this, work, peer] {
        c10::setThreadName(concat("plait peer ", peer));
        use_threads(1);
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        try {
          (this->*work)(peer);
        } catch (const c10::OutOfMemoryError& error) {
          give_up(concat("rank ", rank_, " failed: ", error.msg()));
        } catch (const std::exception&) {
          lose(peer);
        }
      }).detach();
    }
  }
}

void Peers::end_waits_on_interrupt() {
  struct sigaction handler{};
  sigaction(SIGINT, nullptr, &handler);
  handler.sa_handler = [](int signal) {
    ++interrupts;
    previous_handler.sa_handler(signal);
  };
  sigaction(SIGINT, &handler, &previous_handler);
}

void Peers::send_to(int64_t peer) {
  Link& link = links_[peer];
  PacketWriter packet;
  while (true) {
    std::deque<Message> messages;
    {
      std::unique_lock lock(mutex_);
      if (std::exchange(link.sending, false) && (!broken_.empty() || link.left)) changed_.notify_all();
      link.has_mail.wait_for(lock, kHeartbeat, [&] { return !link.outbox.empty(); });
      messages.swap(link.outbox);
      link.waiting_bytes = 0;
      link.sending = !messages.empty();
    }
    do {  // an empty packet is a heartbeat
      while (!messages.empty() && packet.add(messages.front().tag, messages.front().tensor)) messages.pop_front();
      std::vector<c10::intrusive_ptr<c10d::Work>> sends;
      for (at::Tensor& bytes : packet.finish()) {
        std::vector one{std::move(bytes)};
        sends.push_back(backend_->send(one, static_cast<int>(peer), 0));
      }
      for (const auto& send : sends) send->wait(kForEver);
    } while (!messages.empty());
  }
}

void Peers::receive_from(int64_t peer) {
  const auto receive = [&](const at::Tensor& bytes) {
    std::vector one{bytes};
    return backend_->recv(one, static_cast<int>(peer), 0);
  };
  // Gloo fills the front of a buffer that is larger than what was sent.
  const at::Tensor packet = new_packet();
  while (true) {
    receive(packet)->wait(kForEver);
    if (MemoryPool* pool = pool_) allocate_this_threads_tensors_from(*pool);
    deliver(peer, {{Channel::heartbeat}, {}});
    std::vector<Parcel> parcels = read_packet(packet);
    std::deque<c10::intrusive_ptr<c10d::Work>> following;
    for (const Parcel& parcel : parcels)
      following.push_back(parcel.follows ? receive(bytes_of(parcel.tensor)) : nullptr);
    for (Parcel& parcel : parcels) {
      if (following.front()) following.front()->wait(kForEver);
      following.pop_front();
      deliver(peer, {parcel.tag, std::move(parcel.tensor)});
    }
  }
}

void Peers::deliver(int64_t peer, Message message) {
  const std::scoped_lock lock(mutex_);
  Link& link = links_[peer];
  link.last_heard = Clock::now();
  switch (message.tag.channel) {
    case Channel::heartbeat: return;
    case Channel::goodbye: link.left = true; break;
    case Channel::broken: break_job(text_of(message.tensor)); break;
    case Channel::fetch: fetch_arrived_.notify_one(); [[fallthrough]];
    default: link.inbox[message.tag].push_back(std::move(message.tensor));
  }
  changed_.notify_all();
}

void Peers::lose(int64_t peer) {
  // The sender may notice before the receiver has handed over the peer's last words.
  std::this_thread::sleep_for(kPoll);
  const std::scoped_lock lock(mutex_);
  links_[peer].lost = true;
  if (!links_[peer].left) break_job(concat("rank ", peer, " has died: its connection was closed"));
  changed_.notify_all();
}

void Peers::break_job(const std::string& reason) {
  if (!broken_.empty()) return;
  broken_ = reason;
  for (Link& link : links_) {
    link.outbox = {{{Channel::broken}, text_tensor(reason)}};
    link.has_mail.notify_one();
  }
  changed_.notify_all();
}

void Peers::give_up(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  break_job(reason);
}

void Peers::throw_if_broken() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistError, broken_.empty(), "plait: ", broken_, ".");
}

void Peers::post(int64_t peer, const Tag& tag, at::Tensor tensor, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  Link& link = links_[peer];
  if (link.lost || !broken_.empty()) return;
  link.waiting_bytes += static_cast<int64_t>(tensor.nbytes());
  link.outbox.push_back({tag, std::move(tensor)});
  if (urgency == Urgency::now || link.waiting_bytes >= kPacketBytes / 2) link.has_mail.notify_one();
}

void Peers::flush() {
  const std::scoped_lock lock(mutex_);
  wake_senders();
}

void Peers::wake_senders() {
  for (Link& link : links_) {
    if (!link.outbox.empty()) link.has_mail.notify_one();
  }
}

std::optional<at::Tensor> Peers::pop(Link& link, const Tag& tag) {
  const auto box = link.inbox.find(tag);
  if (box == link.inbox.end()) return std::nullopt;
  at::Tensor tensor = std::move(box->second.front());
  box->second.pop_front();
  if (box->second.empty()) link.inbox.erase(box);
  return tensor;
}

at::Tensor Peers::take(int64_t peer, const Tag& tag, const char* activity, int patience) {
  std::unique_lock lock(mutex_);
  Link& link = links_[peer];
  const int interrupts_before = interrupts;
  // Time is counted in polls, so that the time for which this process itself was stopped does not count.
  std::chrono::duration<double> waited{0};
  while (true) {
    if (std::optional<at::Tensor> tensor = pop(link, tag)) return *tensor;
    TORCH_CHECK_WITH(DistError, broken_.empty(), "plait: ", broken_, ".");
    const auto fail = [&](const auto&... what) {
      break_job(concat("rank ", peer, what..., " while rank ", rank_, " was ", activity));
    };
    if (link.lost || (link.left && tag.channel != Channel::fetched)) {
      fail(" has exited");
    } else if (waited > 4 * kHeartbeat && Clock::now() - link.last_heard > patience_.silence) {
      fail(" gave no sign of life for ", patience_.silence.count(),
           " s (see PLAIT_TIMEOUT), so it is dead, stopped or cut off,");
    } else if (waited > patience * patience_.stall) {
      fail(" did not get to the same point in ", patience * patience_.stall.count(), " s (see PLAIT_TIMEOUT)");
    } else if (interrupts != interrupts_before && waited > kHeartbeat) {
      break_job(concat("rank ", rank_, " was interrupted"));
    } else {
      wake_senders();
      const Clock::time_point before = Clock::now();
      changed_.wait_for(lock, kPoll);
      waited += std::min<Clock::duration>(Clock::now() - before, 2 * kPoll);
    }
  }
}

std::pair<int64_t, at::Tensor> Peers::take_fetch_request() {
  std::unique_lock lock(mutex_);
  while (true) {
    for (int64_t peer = 0; peer < count(); ++peer) {
      if (std::optional<at::Tensor> tensor = pop(links_[peer], {Channel::fetch})) return {peer, *tensor};
    }
    fetch_arrived_.wait(lock);
  }
}

std::vector<std::string> Peers::share(const Tag& tag, const std::string& text, const char* activity, int patience) {
  throw_if_broken();
  const at::Tensor own = text_tensor(text);
  for (int64_t peer = 0; peer < count(); ++peer) {
    if (peer != rank_) post(peer, tag, own);
  }
  std::vector<std::string> texts;
  for (int64_t peer = 0; peer < count(); ++peer)
    texts.push_back(peer == rank_ ? text : text_of(take(peer, tag, activity, patience)));
  return texts;
}

std::vector<Key> Peers::share(const Tag& tag, const Key& key, const char* activity, int patience) {
  std::vector<Key> keys;
  for (const std::string& text :
       share(tag, std::string(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)), activity,
             patience)) {
    std::ranges::copy(text, reinterpret_cast<char*>(keys.emplace_back(text.size() / sizeof(int64_t)).data()));
  }
  return keys;
}

void Peers::leave() {
  for (int64_t peer = 0; peer < count(); ++peer) {
    if (peer != rank_) post(peer, {Channel::goodbye}, text_tensor(""));
  }
  std::unique_lock lock(mutex_);
  const auto all_peers = [&](const auto& condition) {
    return std::ranges::all_of(
        links_, [&](const Link& link) { return &link == &links_[rank_] || link.lost || condition(link); });
  };
  const int interrupts_before = interrupts;
  const auto is_done = [&](const Link& link) {
    return link.left || Clock::now() - link.last_heard > patience_.silence;
  };
  while (broken_.empty() && !all_peers(is_done) && interrupts == interrupts_before) changed_.wait_for(lock, kPoll);
  changed_.wait_for(lock, seconds(1), [&] {
    return all_peers([](const Link& link) { return link.outbox.empty() && !link.sending; });
  });
}

}  // namespace plait
