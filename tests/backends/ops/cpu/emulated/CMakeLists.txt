cmake_minimum_required(VERSION 3.18...4.1)
project(emulated_kernels LANGUAGES CXX)

include(${CMAKE_CURRENT_LIST_DIR}/../../../../../backends/csrc/kernels.cmake)
add_executable(serve_programs serve_programs.cpp)
add_kernels(serve_programs)
target_link_options(serve_programs PRIVATE -static)
