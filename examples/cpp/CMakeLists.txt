# Builds a program that runs an FP8 GEMM and attention. Python generates the kernels, and is not needed to run it.
#
#   cmake -S examples/cpp -B build/cpp -DCUTEGEN_ARCH=sm90
#   cmake --build build/cpp
#   build/cpp/example
cmake_minimum_required(VERSION 3.24)

set(CUTEGEN_ARCH sm90 CACHE STRING "The target, as `cutegen generate --arch` takes it")
set(CUTEGEN_GEMM "" CACHE STRING "The GEMM kernel; by default the one that the op takes for the example's shape")
set(CUTEGEN_ATTENTION "" CACHE STRING "The attention kernel; by default the target's first for bf16 heads of 128")
set(CUTEGEN_CHIP "" CACHE STRING "The chip to compile for, as in sm_90a; by default the target's own")

# wgmma and setmaxnreg need a chip's or a family's own instruction set. CUDA_ARCHITECTURES cannot name a family's in
# every CMake, so nvcc is given the chip directly.
set(chip "${CUTEGEN_CHIP}")
if(NOT chip)
  string(REGEX REPLACE "^sm" "sm_" chip "${CUTEGEN_ARCH}")
  string(REGEX REPLACE "_(90|103|121)$" "_\\1a" chip "${chip}")
  string(REGEX REPLACE "_(100|120)$" "_\\1f" chip "${chip}")
endif()
string(REPLACE "sm_" "compute_" instructions "${chip}")

project(cutegen_example LANGUAGES CXX CUDA)
find_package(CUDAToolkit 13.0 REQUIRED)
find_package(Python REQUIRED)

# Runs Python, and sets `result` to the first line of its output.
function(run_python result)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "[^\n]*" line "${output}")
  set(${result} "${line}" PARENT_SCOPE)
endfunction()

set(gemm "${CUTEGEN_GEMM}")
set(attention "${CUTEGEN_ATTENTION}")
if(NOT gemm)
  run_python(gemm -m cutegen list --arch ${CUTEGEN_ARCH} --gemm 200x1024x2048)
endif()
if(NOT attention)
  run_python(attention -m cutegen list --arch ${CUTEGEN_ARCH} "attention_*_bf16_d128_*")
endif()

set(kernels "${CMAKE_CURRENT_BINARY_DIR}/kernels")
run_python(report -m cutegen generate --launcher --arch ${CUTEGEN_ARCH} --out "${kernels}" ${gemm} ${attention})
message(STATUS "cutegen ${report}")
configure_file(kernels.h.in "${kernels}/kernels.h" @ONLY)

# The kernels include CUTLASS's headers, which cutegen's installation has. The launchers do not need them.
run_python(cutlass -c "import cutlass_library\nprint(cutlass_library.__path__[0])")

add_library(kernels STATIC "${kernels}/${gemm}.cu" "${kernels}/${attention}.cu")
target_include_directories(kernels PUBLIC "${kernels}" PRIVATE "${cutlass}/source/include")
target_compile_features(kernels PUBLIC cxx_std_17 cuda_std_17)
target_compile_definitions(kernels PRIVATE NDEBUG)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(kernels PRIVATE "-gencode=arch=${instructions},code=${chip}")
target_compile_options(kernels PRIVATE --expt-relaxed-constexpr --ptxas-options=--register-usage-level=10)
target_link_libraries(kernels PUBLIC CUDA::cudart_static)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE kernels)
