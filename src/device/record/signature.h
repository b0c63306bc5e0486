// Everything about a recorded op that is the same each time it is recorded.
#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/hash.h"
#include "device/record/lazy.h"
#include "ir/ops.h"

namespace plait {

struct Signature;

// Many ops that are recorded as one (see capture.h). Its values are numbered: the entry's operands, and then each
// step's results.
struct Body {
  struct Step {
    std::shared_ptr<const Signature> signature;
    std::vector<int> operands;
    // Among the entry's.
    int first_scalar = 0;
  };
  std::vector<Step> steps;
  std::vector<int> results;
  // Whether a step has a constraint.
  bool constrains = false;
};

struct Signature {
  // A hash that stands for the call and all its types in the key of a graph. It is the same in every process.
  // If it is left 0, it is the hash of the cache's key.
  int64_t id = 0;
  // Null for an ATen op that cannot be recorded with these arguments.
  CallPtr call;
  std::vector<LayoutPtr> results;

  // For an ATen op that takes indices: their bounds, and its twin for indices that are known to be within them.
  std::vector<IndexBounds> bounds{};
  std::shared_ptr<const Signature> in_bounds{};

  // For a constraint.
  ConstraintPtr constraint;
  bool parameter = false;
  // Otherwise the results are per-device if an operand is.
  std::optional<bool> per_device;

  // For an ATen op: how many results each of its returns has (-1 for a single tensor).
  std::vector<int> return_lengths;
  // If there is one, the call is only a name.
  std::shared_ptr<const Body> body;
};

using SignaturePtr = std::shared_ptr<const Signature>;

class SignatureCache {
 public:
  const SignaturePtr* find(const Key& key) { return signatures_.find(key); }

  SignaturePtr insert(Key key, Signature signature) {
    if (signature.id == 0) signature.id = static_cast<int64_t>(hash_of(key));
    if (!signature.bounds.empty()) {
      auto twin = std::make_shared<Signature>(signature);
      auto call = std::make_shared<Call>(*signature.call);
      call->in_bounds = true;
      twin->call = std::move(call);
      twin->id = static_cast<int64_t>(mix(signature.id, 1));
      signature.in_bounds = std::move(twin);
    }
    return signatures_.insert(std::move(key), std::make_shared<Signature>(std::move(signature)));
  }

  // For one of plait's own ops. `details` are the numbers, apart from the types, that decide what `make` gives.
  template <typename Make>
  SignaturePtr own(const char* op, c10::ArrayRef<const TensorType*> operands, const TensorType& result,
                   c10::IntArrayRef details, Make make) {
    key_.assign({0});
    append_list(key_, std::string_view(op));
    for (const TensorType* operand : operands) append_key(key_, *operand);
    append_key(key_, result);
    append_list(key_, details);
    if (const SignaturePtr* known = find(key_)) return *known;
    Signature signature{0, nullptr, {contiguous_layout(result)}};
    signature.call = std::make_shared<Call>(make(signature));
    return insert(key_, std::move(signature));
  }

 private:
  // Some hundred distinct steps' worth.
  Cache<SignaturePtr> signatures_{1 << 15};

  Key key_;
};

}  // namespace plait
