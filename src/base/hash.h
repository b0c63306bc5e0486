// Hashes that are the same in every process of one build. They guard against mistakes, not against attackers.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/cache.h"

namespace plait {

inline uint64_t hash_bytes(const void* data, size_t size) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), size});
}

inline uint64_t hash_of(const Key& key) { return hash_bytes(key.data(), key.size() * sizeof(int64_t)); }

inline uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t both[] = {seed, value};
  return hash_bytes(both, sizeof(both));
}

}  // namespace plait
