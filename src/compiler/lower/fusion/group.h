// Nodes that become one fusion body.
#pragma once

#include <map>

#include "compiler/lower/fusion/dataflow.h"
#include "compiler/lower/fusion/row_space.h"
#include "compiler/target.h"

namespace plait {

// One kernel, or a view.
struct Launch {
  Node node;
  // For a fused node: those that it stands for, in order, and by operand whether that has every row.
  std::vector<int> members{};
  std::vector<bool> is_full{};
  // It stands for one node, whose own kernel is as good unless the launch is shared.
  bool is_plain = false;
};

class FusionGroup {
 public:
  // A tensor, and where its rows are in the group's.
  struct Place {
    ValueId value;
    RowMap rows;
  };

  // `launched` says by node whether its results exist.
  FusionGroup(const Dataflow& flow, const Platform& platform, const std::vector<bool>& launched, int seed);

  // Takes in the seed and all that it needs. Gives a value that must be launched before that can be done, or -1.
  ValueId grow_backward();
  // Takes in the nodes that read what the group holds, if `may_take` agrees, and as far as that saves traffic.
  void grow_forward(const std::function<bool(int)>& may_take);
  Launch write();

 private:
  struct Limits {
    Width width;
    int64_t widest = 1;
    bool by_rows = false;
    bool reduces_rows = false;
    bool sums_columns = false;
    int moves = 0;
  };
  class Writer;

  const Value& domain_of(int n) const;
  RowMap map_of(int n, int slot, const RowMap& domain) const;
  // The place of a view's operand, or with `forward` of its result.
  std::optional<Place> across_view(int view, const RowMap& rows, bool forward);
  // Goes through reshapes and permutations, which need no op.
  Place through_row_views(Place place);
  bool is_constant(ValueId id) const;
  bool is_launched(ValueId id) const;
  bool is_stored(ValueId id) const;

  // These give a value that stands in the way, or -1.
  ValueId take(int n, const RowMap& rows);
  ValueId need(const Place& given);
  bool admit(int n);
  void offer_readers(const Place& place, const std::function<bool(int)>& may_take, std::vector<int>& taken);
  bool saves_traffic(int n) const;

  const Dataflow& flow_;
  const Platform& platform_;
  const std::vector<bool>& launched_;
  int seed_;
  RowSpace space_;
  // With the maps of their domains.
  std::map<int, RowMap> members_;
  // The full tensors that it loads or makes.
  std::vector<Place> held_;
  Limits limits_;
};

}  // namespace plait
