// The ops that have been recorded and not yet launched.
#pragma once

#include <map>
#include <vector>

#include "device/record/author.h"
#include "device/record/signature.h"

namespace plait {

using Scalars = c10::SmallVector<c10::IValue, 2>;
using Lazies = c10::SmallVector<LazyPtr, 3>;

struct Entry {
  SignaturePtr signature;
  Lazies operands;
  Lazies results;
  Scalars scalars;
  Location location;
  // What the recorder sees of the op's scope. See `complete_scopes`.
  ModuleName module;
  Phase phase;
  // Counts up over the life of the process.
  uint64_t serial;
  uint64_t fingerprint;
  Author author;
};

// What a cell held before it was written to, so that the write can be undone.
struct Write {
  c10::weak_intrusive_ptr<Cell> cell;
  Content before;
  // That of the last entry recorded before it.
  uint64_t serial;
  Author author;
};

struct Trace {
  std::vector<Entry> entries;
  std::vector<Write> writes;
  // See `Graph::process_axes`.
  Axes process_axes{};

  // Whether a process cannot work on such a value alone.
  bool needs_peers(const Sharding& sharding) const {
    return process_axes.empty() ? !sharding.axes().empty() : !independent(sharding.axes(), process_axes);
  }
  // The op that made `value` is part of the update, if it is still pending and autograd did not run it.
  void note_parameter_write(const Lazy& value);
  // Takes back a trace that was launched and did not go through.
  void merge(Trace other);
  // The cell's writes can no longer be undone.
  void forget_writes(const Cell& cell);
  // Does what an exception from the entry with this serial would have done in eager PyTorch: its thread has made no
  // write from then on. Whatever depends on the entry has failed, and has stopped its own thread in the same way.
  // Everything else is pending again. `stopped` gains each of those threads, with the serial at which it stops.
  void fail_from(uint64_t serial, const std::exception_ptr& error, std::map<Author, uint64_t>& stopped);
};

}  // namespace plait
