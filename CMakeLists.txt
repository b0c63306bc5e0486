cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(plait VERSION ${version} LANGUAGES CXX)

option(PLAIT_WITH_TORCH "Build the runtime, the device and the API" ON)
set(PLAIT_TORCH_ROOT "" CACHE PATH "A libtorch folder. The default is the PyTorch that Python imports")
option(PLAIT_TESTS "Build the C++ tests" OFF)
set(PLAIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(PLAIT_SANITIZE)
  add_compile_options(-fsanitize=${PLAIT_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${PLAIT_SANITIZE})
endif()

function(plait_library name kind)
  list(TRANSFORM ARGN PREPEND src/)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${name} ${kind} ${sources})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_compile_features(${name} PUBLIC cxx_std_20)
endfunction()

# These layers see no PyTorch header.
plait_library(plait_compiler STATIC sharding ir compiler)
target_precompile_headers(plait_compiler PRIVATE <algorithm> <complex> <functional> <map> <memory> <ranges> <sstream>)

if(PLAIT_WITH_TORCH)
  find_package(Threads REQUIRED)
  find_package(OpenMP REQUIRED)
  include(cmake/find_torch.cmake)
  plait_import_torch(${TORCH_FOLDER})
  target_compile_definitions(plait::torch INTERFACE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)

  plait_library(plait_runtime STATIC runtime)
  # A flag and not a library's path, so that the OpenMP that PyTorch brings is the one that is loaded.
  target_compile_options(plait_runtime PUBLIC $<BUILD_INTERFACE:${OpenMP_CXX_FLAGS}>)
  target_link_libraries(plait_runtime PUBLIC plait_compiler plait::torch Threads::Threads ${OpenMP_CXX_FLAGS})
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set_property(SOURCE src/runtime/cpu/vector/avx2.cpp PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
    set_property(SOURCE src/runtime/cpu/vector/avx512.cpp
      PROPERTY COMPILE_OPTIONS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()

  plait_library(plait_device STATIC device api)
  target_include_directories(plait_device PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(plait_device PUBLIC plait_runtime)
  # PyTorch's headers take longer to read than most of these files take to compile.
  target_precompile_headers(plait_runtime PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>)
  target_precompile_headers(plait_device REUSE_FROM plait_runtime)
  file(GLOB vector_sources src/runtime/cpu/vector/*.cpp)
  set_property(SOURCE ${vector_sources} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endif()

# Only pip builds the Python module.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(torch_python SHARED IMPORTED)
  set_target_properties(torch_python PROPERTIES IMPORTED_LOCATION ${TORCH_FOLDER}/lib/libtorch_python.so)
  target_link_libraries(torch_python INTERFACE plait::torch)

  file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE plait_device torch_python)
  target_precompile_headers(_C PRIVATE <torch/csrc/utils/pybind.h>)
  # NVIDIA's wheels put NVRTC in the last two, for CUDA 13 and for 12.
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cuda_nvrtc/lib")
  file(CONFIGURE OUTPUT torch_version.txt CONTENT "${TORCH_VERSION}")
  install(TARGETS _C DESTINATION plait COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES ${PROJECT_BINARY_DIR}/torch_version.txt DESTINATION plait COMPONENT python EXCLUDE_FROM_ALL)
endif()

include(cmake/install.cmake)

if(PLAIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
