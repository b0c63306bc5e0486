#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace plait {

// Gives each distinct text a small number, as a value of the enum `Id`. Any thread may use it.
template <typename Id>
class Interner {
 public:
  // `first` gets the number 0.
  explicit Interner(std::string first) { intern(std::move(first)); }

  Id intern(std::string text) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, added] = ids_.try_emplace(std::move(text), static_cast<Id>(texts_.size()));
    if (added) texts_.push_back(entry->first);
    return entry->second;
  }

  std::string text_of(Id id) {
    const std::scoped_lock lock(mutex_);
    return texts_.at(static_cast<size_t>(id));
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> texts_;
  std::unordered_map<std::string, Id> ids_;
};

}  // namespace plait
