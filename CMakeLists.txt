cmake_minimum_required(VERSION 3.18)
project(lockstep LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(source kernels/cpu/csrc)
file(GLOB common CONFIGURE_DEPENDS ${source}/*.cpp)
nanobind_add_module(_cpu NOMINSIZE ${common} ${source}/isa/portable.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# The bits depend on every rounding being the one that is written, whatever CXXFLAGS holds.
target_compile_options(_cpu PRIVATE
  -O3 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing
  -Wall -Wextra -Wno-maybe-uninitialized)

function(add_instruction_set name)
  target_sources(_cpu PRIVATE ${source}/isa/${name}.cpp)
  set_source_files_properties(${source}/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  # A full tile needs all 16 registers, and GCC's usual allocator spills some.
  add_instruction_set(avx2 -mavx2 -mfma $<$<CXX_COMPILER_ID:GNU>:-fira-algorithm=priority>)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
else()
  add_instruction_set(neon)
endif()

install(TARGETS _cpu LIBRARY DESTINATION lockstep)
