// What an ATen op's schema and tags say about recording it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

namespace plait {

struct OpTraits {
  struct Argument {
    // A number in this place becomes a run-time parameter.
    bool lifted = false;
    // It may hold CPU tensors with dimensions.
    bool takes_cpu_indices = false;
    bool written = false;
    // An `out=` argument.
    bool out = false;
  };

  // "aten::add_.Tensor"
  std::string name;
  int64_t name_hash = 0;
  std::string family;
  bool pointwise = false;
  // Its results' shapes depend on data, or its code is not ATen's, so it runs at once, on the host.
  bool runs_on_host = false;
  std::vector<Argument> arguments;

  // Whether a CPU tensor without dimensions in that place is taken as a number.
  bool lifts_tensor(size_t argument, const at::Tensor& tensor) const;
};

// For an op in the aten namespace. The result lives for ever.
const OpTraits& traits_of(const c10::OperatorHandle& op);

std::string full_name(const c10::OperatorHandle& op);

}  // namespace plait
