cmake_minimum_required(VERSION 3.18)
project(lockstep LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(source kernels/cpu/csrc)
file(GLOB common CONFIGURE_DEPENDS ${source}/*.cpp ${source}/binding/*.cpp ${source}/weights/*.cpp)
nanobind_add_module(_cpu NOMINSIZE ${common} ${source}/isa/portable.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# The bits depend on every rounding being the one that is written, whatever CXXFLAGS holds.
target_compile_options(_cpu PRIVATE
  -O3 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing
  -Wall -Wextra -Wno-maybe-uninitialized)

function(add_with_flags name)
  target_sources(_cpu PRIVATE ${source}/${name}.cpp)
  set_source_files_properties(${source}/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  # A full tile needs all 16 registers, and GCC's usual allocator spills some.
  add_with_flags(isa/avx2 ${avx2} $<$<CXX_COMPILER_ID:GNU>:-fira-algorithm=priority>)
  add_with_flags(isa/avx512 ${avx512})
  add_with_flags(isa/avx512_bf16 ${avx512} -mavx512bf16)
  add_with_flags(multipliers/avx2 ${avx2})
  add_with_flags(multipliers/avx512 ${avx512})
  add_with_flags(multipliers/vnni ${avx512} -mavx512vnni)
  add_with_flags(multipliers/winograd ${avx512} -mavx512vnni)
  add_with_flags(multipliers/amx ${avx512})
else()
  add_with_flags(isa/neon)
  add_with_flags(isa/neon_bf16 -march=armv8.2-a+bf16)
  add_with_flags(multipliers/bfmmla -march=armv8.2-a+bf16)
endif()

install(TARGETS _cpu LIBRARY DESTINATION lockstep)
