// A program over whole tensors, in single assignment and in the order in which it runs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/call.h"
#include "ir/location.h"
#include "ir/scope.h"

namespace plait {

using ValueId = int;

// A sharding that is given, by an annotation or because the value is already computed, and what it is for.
struct Constraint {
  Sharding sharding;
  // Those of its axes that split the batch. They spread first, so a weight that is split on one is gathered.
  Axes data_axes{};
  // Whether propagation may split the value further.
  bool open = false;

  bool operator==(const Constraint&) const = default;
};

using ConstraintPtr = std::shared_ptr<const Constraint>;

void append_key(Key& key, const Constraint& constraint);

struct Value {
  TensorType type;
  // On inputs and on the results of constraints. An input without one is still on the host.
  ConstraintPtr constraint{};
  // A model's weight. In a conflict that is not over a data axis, it stays and the other operand moves.
  bool parameter = false;
  // Inside shard_map: each device holds a tensor of the whole shape, with its own content.
  bool per_device = false;
  // Filled in by the partitioner.
  Sharding sharding{};
  // The line of the annotation that the constraint comes from, for reports. It is no part of a graph's key.
  Location annotated_at = Location::unknown;
  // Each device's shard lies in the host's memory.
  bool on_host = false;
};

struct Node {
  CallPtr call;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  int first_scalar = 0;
  // The recorded op that this node stands for or serves, by its place in the graph as recorded.
  int origin = -1;
  Location location = Location::unknown;
  Scope scope{};

  // Filled in by the partitioner: the op can refuse its data; it runs on gathered operands for want of a rule;
  // it turns a parameter into its next value.
  bool may_fail = false;
  bool gathered = false;
  bool updates_parameter = false;
  // For a node that works on one tile in time: the digits that are added to its device's id (see axis.h).
  int64_t tile = 0;

  bool is(const char* op) const { return call->op == op; }
};

// A node that stands for `original`, or serves it. It has the same origin, location, scope and tile, and no
// scalars or flags.
Node node_for(const Node& original, CallPtr call, std::vector<ValueId> operands, std::vector<ValueId> results);

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  // The user's choice to round each device's partial result of a 16-bit op, which is otherwise kept in float32.
  bool rounds_partials = false;
  // If each process has a graph of its own, the axes that tell them apart. See compiler/spmd/separate.h.
  Axes process_axes{};

  // For a pass that writes the nodes anew.
  Graph without_nodes() const { return {values, {}, inputs, outputs, rounds_partials, process_axes}; }
  // The dtype of a partial sum or product whose result has `dtype`.
  DType partial_type(DType dtype) const { return rounds_partials ? dtype : accumulation_type(dtype); }

  ValueId add_value(Value value);
  ValueId add_input(Value value);
  const TensorType& type(ValueId id) const { return values[id].type; }
};

// Whether the node's result is its operand's memory, seen in another way.
bool is_view(const Node& node);

// Whether it copies between the device and the host.
bool is_transfer(const Node& node);
// Whether processes with graphs of their own all have this collective. No pass may add, drop or reorder those.
bool is_common_collective(const Graph& program, const Node& node);

// For each value, the nodes that read it, in order and once a read.
std::vector<std::vector<int>> users_of(const Graph& graph);

// For each value, whether the graph returns it.
std::vector<bool> output_flags(const Graph& graph);

// For each value, whether it is a parameter, or is made of parameters alone.
std::vector<bool> weight_flags(const Graph& graph);
// The same, for whether it depends on any.
std::vector<bool> depends_on_parameters(const Graph& graph);

// A value that is split in time, as a tensor of its own that has only that tile's elements.
Value tile_alone(Value value, int64_t tile);

// The devices that run a node of a partitioned program.
const Stage& stage_of(const Graph& program, const Node& node);
// `order` lists the nodes by their present places.
void reorder(Graph& graph, const Shape& order);

// The text that `parse_graph` reads (see parser.h), and one node's results and call in it.
std::string to_string(const Graph& graph);
std::string to_string(const Graph& graph, const Node& node);

// Throws if a value is read before it is made or made twice, if a call does not fit its node, or if a
// sharding does not fit its type. Once any value has a sharding, the graph counts as partitioned: then every value
// must have one, no constraint node may be left, and each collective must be the one between its two shardings.
void verify(const Graph& graph);

}  // namespace plait
