# The target plait::torch, for plait's build and for those that use it. find_package(Torch) would demand a CUDA
# toolkit beside a CUDA build.

# Sets `result` to a release such as 2.13.0, or to nothing if the folder holds no libtorch.
function(plait_torch_release result folder)
  set(PACKAGE_VERSION "")
  include(${folder}/share/cmake/Torch/TorchConfigVersion.cmake OPTIONAL)
  set(${result} "${PACKAGE_VERSION}" PARENT_SCOPE)
endfunction()

function(plait_import_torch folder)
  add_library(plait::torch INTERFACE IMPORTED)
  target_include_directories(plait::torch INTERFACE ${folder}/include ${folder}/include/torch/csrc/api/include)
  target_link_libraries(plait::torch INTERFACE ${folder}/lib/libtorch_cpu.so ${folder}/lib/libc10.so)
endfunction()
