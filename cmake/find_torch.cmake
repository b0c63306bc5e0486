# Sets TORCH_FOLDER and TORCH_RELEASE for the PyTorch to build against. With Python's, it sets TORCH_VERSION too, which
# also names the kind of build, as in 2.13.0+cpu.
include(${CMAKE_CURRENT_LIST_DIR}/import_torch.cmake)

if(PLAIT_TORCH_ROOT AND NOT SKBUILD)
  set(TORCH_FOLDER ${PLAIT_TORCH_ROOT})
else()
  find_package(Python 3.11 COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -W ignore -c "import torch; print(torch.__path__[0], torch.__version__, sep=';', end='')"
    OUTPUT_VARIABLE torch_facts
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "plait needs PyTorch, which '${Python_EXECUTABLE}' cannot import. Install it, or for the C++ "
                        "library give -DPLAIT_TORCH_ROOT=<a libtorch folder>.")
  endif()
  list(GET torch_facts 0 TORCH_FOLDER)
  list(GET torch_facts 1 TORCH_VERSION)
endif()

plait_torch_release(TORCH_RELEASE ${TORCH_FOLDER})
if(NOT TORCH_RELEASE)
  message(FATAL_ERROR "'${TORCH_FOLDER}' is no libtorch folder: that has include, lib and share/cmake/Torch in it.")
endif()
