# The C++ package: `cmake --install` gives find_package(plait). A wheel takes none of it.
include(CMakePackageConfigHelpers)
set(package_folder lib/cmake/plait)

function(plait_export target name export)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT ${export} ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
endfunction()

plait_export(plait_compiler compiler plait_compiler)
install(EXPORT plait_compiler NAMESPACE plait:: DESTINATION ${package_folder})

# The headers of the layers without PyTorch go under plait/, where they cannot clash with a user's own.
install(CODE "set(sources [[${PROJECT_SOURCE_DIR}/src]])")
install(CODE [[
  file(GLOB_RECURSE headers RELATIVE ${sources} ${sources}/base/*.h ${sources}/sharding/*.h ${sources}/ir/*.h ${sources}/compiler/*.h)
  foreach(header ${headers})
    file(READ ${sources}/${header} text)
    string(REPLACE "#include \"" "#include \"plait/" text "${text}")
    file(WRITE $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/include/plait/${header} "${text}")
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_PREFIX}/include/plait/${header})
  endforeach()
]])

if(PLAIT_WITH_TORCH)
  plait_export(plait_runtime runtime plait_api)
  plait_export(plait_device plait plait_api)
  install(EXPORT plait_api NAMESPACE plait:: DESTINATION ${package_folder})
  install(DIRECTORY include/plait DESTINATION include)
  install(FILES cmake/import_torch.cmake DESTINATION ${package_folder})
endif()

configure_file(cmake/plait-config.cmake.in plait-config.cmake @ONLY)
write_basic_package_version_file(plait-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/plait-config.cmake ${PROJECT_BINARY_DIR}/plait-config-version.cmake
        DESTINATION ${package_folder})
