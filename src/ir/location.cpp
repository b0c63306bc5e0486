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

// A text is the line, and perhaps a null character and the module.
Location intern(std::string text) {
  Table& all = table();
  const std::scoped_lock lock(all.mutex);
  const auto [entry, added] = all.locations.try_emplace(std::move(text), Location(all.texts.size()));
  if (added) all.texts.push_back(entry->first);
  return entry->second;
}

std::string text_of(Location location) {
  const std::scoped_lock lock(table().mutex);
  return table().texts.at(static_cast<size_t>(location));
}

}  // namespace

Location intern_location(const std::string& file, int line) { return intern(concat(file, ":", line)); }

Location with_module(Location line, const std::string& module) { return intern(to_string(line) + '\0' + module); }

Location without_module(Location location) {
  return location == Location::unknown ? location : intern(to_string(location));
}

std::string to_string(Location location) {
  const std::string text = text_of(location);
  return text.substr(0, text.find('\0'));
}

std::string module_of(Location location) {
  const std::string text = text_of(location);
  return text.find('\0') == std::string::npos ? "" : text.substr(text.find('\0') + 1);
}

}  // namespace plait
