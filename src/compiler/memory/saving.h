// One thing that a program does to take less memory.
#pragma once

#include <array>

#include "ir/graph.h"

namespace plait {

struct Saving {
  enum class Kind : uint8_t { recomputed, tiled, offloaded };

  Saving(Kind how, const Node& node, int64_t size, double cost, int64_t count = 1)
      : kind(how),
        op(node.call->op),
        location(node.location),
        module(node.scope.module),
        bytes(size),
        seconds(cost),
        tiles(count) {}

  Kind kind;
  // Of the node that is run again, that makes the tensor or first reads it, or that makes a loop's largest tensor.
  std::string op;
  Location location;
  ModuleName module;
  // That tensor's, on one device.
  int64_t bytes;
  // The time that it adds, if nothing hides that.
  double seconds;
  int64_t tiles;
};

inline const char* to_string(Saving::Kind kind) {
  return std::array{"recomputed", "tiled", "offloaded"}.at(static_cast<size_t>(kind));
}

// A program that has been rewritten to take less memory, and how.
struct Rewritten {
  Graph program;
  std::vector<Saving> savings{};
};

}  // namespace plait
