#include "ir/location.h"

#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/message.h"

namespace plait {
namespace {

struct Table {
  std::mutex mutex;
  std::vector<std::string> texts{"an unknown line"};
  std::unordered_map<std::string, Location> locations;
};

Table& table() {
  static auto& instance = *new Table;  // worker threads may outlive static destructors
  return instance;
}

}  // namespace

Location intern_location(const std::string& file, int line) {
  Table& all = table();
  const std::scoped_lock lock(all.mutex);
  const auto [entry, added] = all.locations.try_emplace(concat(file, ":", line), Location(all.texts.size()));
  if (added) all.texts.push_back(entry->first);
  return entry->second;
}

std::string to_string(Location location) {
  const std::scoped_lock lock(table().mutex);
  return table().texts.at(static_cast<size_t>(location));
}

}  // namespace plait
