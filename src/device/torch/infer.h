// Works out an ATen call's signature from the types of its results. A Meta kernel may run Python, so the engine's
// mutex must be free.
#pragma once

#include "device/record/signature.h"
#include "device/torch/op_traits.h"

namespace plait {

// The results are the op's returns, and then the arguments that it writes to without returning them.
// Gives a signature with no call if the Meta kernel refuses, or if an argument has no form in the IR.
Signature infer_signature(const c10::OperatorHandle& op, const OpTraits& traits,
                          c10::ArrayRef<c10::IValue> arguments);

// Calls `visit` with each tensor of an argument, and with an undefined one for each None in a list of them.
template <typename Visit>
void for_each_tensor(const c10::IValue& argument, Visit visit) {
  if (argument.isTensor()) {
    visit(argument.toTensor());
  } else if (argument.isTensorList() || argument.isOptionalTensorList()) {
    static const at::Tensor none;
    for (const c10::IValue& item : argument.toListRef()) visit(item.isTensor() ? item.toTensor() : none);
  }
}

}  // namespace plait
