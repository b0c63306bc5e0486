#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace plait {

// Lets go of the GIL, and turns PyTorch's errors and warnings into Python's.
template <typename Result, typename... Arguments>
auto released(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) {
    HANDLE_TH_ERRORS
    const pybind11::gil_scoped_release no_gil;
    try {
      return function(std::forward<Arguments>(arguments)...);
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK_VALUE(false, error.what());
    }
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

}  // namespace plait
