# Defines `add_kernels(target)`, which gives a target the runtime and the kernels for each instruction set (level).
set(LIGHTSHARD_SOURCE_DIR ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

function(add_part target name)
  cmake_parse_arguments(PART "" "" "SOURCES;OPTIONS" ${ARGN})
  add_library(${name} OBJECT ${PART_SOURCES})
  target_include_directories(${name} PRIVATE ${LIGHTSHARD_SOURCE_DIR})
  # Without contraction, an expression rounds alike in every kernel that it is inlined into.
  target_compile_options(${name} PRIVATE -O2 -Wall -ffp-contract=off -fno-math-errno ${PART_OPTIONS})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_level target level)
  # GCC's own intrinsics set off its warnings about uninitialised values.
  add_part(${target} ${level} SOURCES ${LIGHTSHARD_SOURCE_DIR}/kernels/level.cpp
           OPTIONS -DLEVEL=${level} -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> ${ARGN})
endfunction()

function(add_kernels target)
  target_include_directories(${target} PRIVATE ${LIGHTSHARD_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  file(GLOB runtime_sources CONFIGURE_DEPENDS ${LIGHTSHARD_SOURCE_DIR}/runtime/*.cpp)
  # Lowest level first: of an inline function that several objects hold, the linker keeps the first.
  add_part(${target} runtime SOURCES ${runtime_sources})
  add_level(${target} portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DLEVEL_AVX512)
    set(vnni ${avx512} -mavx512vnni -DLEVEL_VNNI)
    add_level(${target} avx2 ${avx2} -DLEVEL_AVX2)
    add_level(${target} avx512 ${avx512})
    add_level(${target} avx512_vnni ${vnni})
    add_level(${target} avx512_bf16 ${vnni} -mavx512bf16 -DLEVEL_BF16)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    # GCC's early scheduling hoists so many loads that a tile's sums no longer fit in the registers.
    set(neon -DLEVEL_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
    add_level(${target} neon ${neon})
    add_level(${target} neon_dotprod ${neon} -march=armv8.2-a+dotprod -DLEVEL_DOTPROD)
  endif()
endfunction()
