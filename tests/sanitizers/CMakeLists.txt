# The kernels' module again, under -fsanitize=${SANITIZERS}.
cmake_minimum_required(VERSION 3.18...4.1)
project(sanitized_kernels LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(csrc ${CMAKE_CURRENT_LIST_DIR}/../../backends/csrc)
include(${csrc}/kernels.cmake)
nanobind_add_module(_kernels NOSTRIP ${csrc}/module.cpp)
add_kernels(_kernels)
target_link_options(_kernels PRIVATE -fsanitize=${SANITIZERS})

# Levels that this processor cannot run are only needed for linking, and would take most of the time.
get_directory_property(parts BUILDSYSTEM_TARGETS)
foreach(part ${parts})
  if(part IN_LIST LEVELS OR part MATCHES "^(runtime|_kernels)$")
    target_compile_options(${part} PRIVATE -O1 -g1 -fsanitize=${SANITIZERS} -fno-sanitize-recover=all)
  else()
    target_compile_options(${part} PRIVATE -fno-inline -Og)
  endif()
endforeach()
