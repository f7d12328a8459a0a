cmake_minimum_required(VERSION 3.18)
project(nybble LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One extension module per instruction set, all from the same source. Were they linked together, the
# linker could keep the AVX-512 copy of a shared inline function and crash older CPUs.
function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  nanobind_add_module(_${isa} NB_STATIC NOMINSIZE
                      kernels/csrc/module.cpp kernels/csrc/hybrid_ops.cpp kernels/csrc/lora.cpp
                      kernels/csrc/paging.cpp kernels/csrc/trellis_search.cpp)
  target_compile_definitions(_${isa} PRIVATE NYBBLE_${upper} NYBBLE_MODULE=_${isa})
  # No implicit fused multiply-adds: the compiler would place them differently in tiles of different
  # shapes, and a token's bits would depend on its batch.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION nybble_kernels/cpu)
endfunction()

if(NYBBLE_EMULATE)  # set by the tests, to run an instruction set that the CPU lacks through SIMDe
  # Each emulated instruction stays a function, on top of what the CPU does have. Inlined, they take minutes to compile.
  add_kernels(${NYBBLE_EMULATE} -O1 -fno-inline -march=native -Wno-psabi -Wno-ignored-attributes -DSIMDE_NO_INLINE -DNYBBLE_SIMDE
              -I${CMAKE_SOURCE_DIR}/tests/kernels)
  return()
endif()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of uninitialized values inside its own AVX-512 headers.
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c
              -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
