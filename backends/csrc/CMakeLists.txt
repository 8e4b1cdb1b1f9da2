cmake_minimum_required(VERSION 3.18...4.1)
project(lightshard LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Lightshard's CPU kernels need a C++ compiler (GCC 11 or Clang 14, or later), and no working one was found. "
    "Install one, then try again:\n"
    "  Debian, Ubuntu: apt install g++\n"
    "  Fedora, RHEL:   dnf install gcc-c++\n"
    "  macOS:          xcode-select --install\n")
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR
    "Lightshard's CPU kernels need Python's header files. Install them, then try again:\n"
    "  Debian, Ubuntu: apt install python3-dev\n"
    "  Fedora, RHEL:   dnf install python3-devel\n")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

include(kernels.cmake)
nanobind_add_module(_kernels NOSTRIP module.cpp)
add_kernels(_kernels)
install(TARGETS _kernels LIBRARY DESTINATION tgi_backends/ops/cpu)
