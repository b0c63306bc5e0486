#include "device/record/author.h"

#include <torch/csrc/autograd/function.h>

#include <mutex>
#include <unordered_set>

#include "runtime/threads.h"

namespace plait {
namespace {

struct Living {
  std::mutex mutex;
  std::unordered_set<Author> authors;
};

Living& living() {
  static auto& all = *new Living;  // threads may end after static destructors have run
  return all;
}

struct Presence {
  Author author = at::RecordFunction::currentThreadId();

  Presence() {
    const std::scoped_lock lock(living().mutex);
    living().authors.insert(author);
  }

  ~Presence() {
    if (in_forked_child()) return;
    const std::scoped_lock lock(living().mutex);
    living().authors.erase(author);
  }
};

}  // namespace

Author current_author() {
  if (const auto node = torch::autograd::get_current_node()) return node->thread_id();
  thread_local const Presence presence;
  return at::RecordFunction::currentThreadId();
}

bool has_ended(Author author) {
  const std::scoped_lock lock(living().mutex);
  return !living().authors.contains(author);
}

}  // namespace plait
