# Targets for the PyTorch that Python_EXECUTABLE imports. find_package(Torch) would demand a CUDA toolkit
# beside a CUDA wheel.
execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c "import torch; print(torch.__path__[0], torch.__version__, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)

foreach(name c10 torch_cpu torch_python)
  add_library(${name} SHARED IMPORTED GLOBAL)
  set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${TORCH_ROOT}/lib/lib${name}.so)
endforeach()
target_include_directories(c10 INTERFACE ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_compile_definitions(c10 INTERFACE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)
target_link_libraries(torch_cpu INTERFACE c10)
target_link_libraries(torch_python INTERFACE torch_cpu)
