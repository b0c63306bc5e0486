#include "ir/location.h"

#include "base/interner.h"
#include "base/message.h"

namespace plait {
namespace {

Interner<Location>& locations() {
  // Worker threads may outlive static destructors.
  static auto& instance = *new Interner<Location>("an unknown line");
  return instance;
}

}  // namespace

Location intern_location(const std::string& file, int line) { return locations().intern(concat(file, ":", line)); }

std::string to_string(Location location) { return locations().text_of(location); }

}  // namespace plait
