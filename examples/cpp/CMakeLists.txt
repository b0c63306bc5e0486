cmake_minimum_required(VERSION 3.25)
project(plait_example LANGUAGES CXX)

find_package(plait REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE plait::plait)

add_executable(partition partition.cpp)
target_link_libraries(partition PRIVATE plait::compiler)
