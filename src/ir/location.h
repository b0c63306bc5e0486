// Lines of the user's code, interned so that a node carries only a number.
#pragma once

#include <cstdint>
#include <string>

namespace plait {

enum class Location : uint32_t { unknown = 0, last = UINT32_MAX };

Location intern_location(const std::string& file, int line);

// "train.py:12"
std::string to_string(Location location);

}  // namespace plait
