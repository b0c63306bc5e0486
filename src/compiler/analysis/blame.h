// Which annotations a collective comes from, and which annotations do more harm than good.
#pragma once

#include "compiler/analysis/cost.h"

namespace plait {

// Autograd adds up gradients at no line of its own. Such a node takes the line and the module of its last operand.
Graph with_every_line(Graph program);

// Each split value is put down to the nearest annotation that has that axis, by way of values that all have it.
class Blame {
 public:
  // Takes what `distribute` has given.
  explicit Blame(const Graph& program);

  // For a collective from `source` to `result` along `axes`: the annotations behind the layout that it makes, and
  // then those behind the one that it finds.
  std::vector<Location> annotations_behind(ValueId source, ValueId result, const Axes& axes);

 private:
  const std::vector<Location>& nearest(const Axis& axis);

  const Graph& program_;
  std::vector<std::vector<int>> neighbours_;
  std::vector<std::pair<Axis, std::vector<Location>>> nearest_;
};

struct NeedlessAnnotation {
  Location line;
  // Fewer, on the device that receives most.
  int64_t bytes_saved;
};

// Compiles the recorded graph without each line of annotations in turn. Gives the lines without which less would be
// sent, with no more work and hardly more memory on a device, the worst first.
std::vector<NeedlessAnnotation> needless_annotations(const Graph& recorded, const std::vector<bool>& donated,
                                                     const Cluster& cluster);

}  // namespace plait
