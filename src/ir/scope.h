// The part of a training step that a node belongs to.
#pragma once

#include <cstdint>
#include <string>

namespace plait {

struct Graph;

// A module of the model, by its interned name.
enum class ModuleName : uint32_t { unknown = 0, last = UINT32_MAX };

// What autograd runs is backward, which includes the forward ops that activation checkpointing repeats.
enum class Phase : uint8_t { forward, backward, update };

struct Scope {
  // Known only in dry runs, and only for reports. It is no part of a graph's key, so no pass may depend on it.
  ModuleName module = ModuleName::unknown;
  // From 0 in each graph. Forward passes with no backward pass between them share a number.
  int microbatch = 0;
  Phase phase = Phase::forward;
  // The process runs it on data of its own, so it is split over no axis of `Graph::process_axes`.
  bool per_process = false;

  bool operator==(const Scope&) const = default;
};

ModuleName intern_module(std::string name);
// Empty if the module is unknown.
std::string to_string(ModuleName module);
const char* to_string(Phase phase);

// Takes a graph with the two things that the recorder sees: the ops that autograd ran are `backward`, and those
// whose results were written to parameters are `update`. Gives every node its phase and microbatch:
//
// - The update also holds what computes those results after the last backward op, such as an optimizer's state, and
//   whatever else is made of finished gradients, such as their norm.
// - After a backward pass, the first forward op that reads a weight or leads to another backward pass begins the
// next
//   microbatch. Adding up the losses does not.
//
// Nothing outside the graph matters, so equal graphs get equal scopes, in every step and in every process.
void complete_scopes(Graph& graph);

}  // namespace plait
