// The ops that read a view from its storage's value, and those that write it back.
#pragma once

#include "device/record/trace.h"

namespace plait {

// Ops of one operand each, applied in turn.
struct Link {
  SignaturePtr signature;
  Scalars scalars;
};
using Chain = std::vector<Link>;

// A read is `open`, `take`, then `present`. A write is the reverse: `gather` shapes the new elements, `put` writes
// them into the opened value, and `close` gives that the storage's layout again.
struct ViewPlan {
  Chain open;
  // Both are empty if the view has all the storage's elements.
  Chain take;
  Chain put;
  Chain present;
  Chain gather;
  Chain close;
};

class ViewPlanner {
 public:
  explicit ViewPlanner(SignatureCache& signatures) : signatures_(signatures) {}

  // The view has elements. A write through it takes one element for those that it repeats with a stride of 0.
  std::shared_ptr<const ViewPlan> plan(const Layout& base, const at::Tensor& view);

 private:
  SignatureCache& signatures_;
  Cache<std::shared_ptr<const ViewPlan>> plans_{1 << 13};
  Key key_;
};

}  // namespace plait
