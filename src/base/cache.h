// A least-recently-used cache whose keys are strings of integers, compared in full.
#pragma once

#include <cstdint>
#include <list>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace plait {

using Key = std::vector<int64_t>;

// Appends the length too, so that neighbouring lists cannot be confused.
template <typename Items>
void append_list(Key& key, const Items& items) {
  key.push_back(static_cast<int64_t>(items.size()));
  key.insert(key.end(), items.begin(), items.end());
}

template <typename T>
class Cache {
 public:
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  // The pointer is good until the next insertion.
  const T* find(const Key& key) {
    auto found = index_.find(bytes(key));
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->value;
  }

  // Evicts the oldest entries until the total cost fits, but always keeps the new one.
  const T& insert(Key key, T value, size_t cost = 1) {
    if (const T* present = find(key)) return *present;
    entries_.push_front({std::move(key), std::move(value), cost});
    index_.emplace(bytes(entries_.front().key), entries_.begin());
    cost_ += cost;
    while (cost_ > capacity_ && entries_.size() > 1) {
      cost_ -= entries_.back().cost;
      index_.erase(bytes(entries_.back().key));
      entries_.pop_back();
    }
    return entries_.front().value;
  }

  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    Key key;
    T value;
    size_t cost;
  };

  static std::string_view bytes(const Key& key) {
    return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
  }

  size_t capacity_;
  size_t cost_ = 0;
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
};

}  // namespace plait
