# Adds the CUDA kernels to `kernel_objects`, and what they link with to `cuda_runtime`.
add_library(cuda_runtime INTERFACE)

find_program(ANYSHARD_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
file(STRINGS ${ANYSHARD_TORCH_DIR}/version.py torch_cuda REGEX "^cuda")
string(REGEX MATCH "'([0-9]+)\\." torch_cuda "${torch_cuda}")
set(torch_cuda "${CMAKE_MATCH_1}")

set(obstacle "")
if(NOT ANYSHARD_CUDA)
  set(obstacle "ANYSHARD_CUDA is off")
elseif(NOT torch_cuda)
  set(obstacle "this torch has no CUDA")
elseif(NOT ANYSHARD_NVCC)
  set(obstacle "nvcc is not on PATH or in CUDA_HOME")
else()
  execute_process(COMMAND ${ANYSHARD_NVCC} --version OUTPUT_VARIABLE nvcc_version)
  if(NOT nvcc_version MATCHES "release ${torch_cuda}\\.")
    set(obstacle "torch is built for CUDA ${torch_cuda}, and ${ANYSHARD_NVCC} is for another")
  endif()
endif()
if(obstacle)
  if(ANYSHARD_CUDA STREQUAL "ON")
    message(FATAL_ERROR "The CUDA kernels cannot be built: ${obstacle}")
  endif()
  message(STATUS "No CUDA kernels: ${obstacle}")
  return()
endif()

# "8.0;9.0+PTX" or "8.0 9.0a", as torch reads it. Machine code runs on later GPUs of its own major
# version, and the PTX on any later one.
set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT wanted)
  set(wanted "7.5 8.0 9.0+PTX")
endif()
string(REGEX MATCHALL "[^ ;]+" wanted "${wanted}")
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(arch IN LISTS wanted)
  if(NOT arch MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes numbers, as in \"8.0 9.0+PTX\", but has \"${arch}\"")
  endif()
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
  if(CMAKE_MATCH_3)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER ${ANYSHARD_NVCC})
# The runtime that torch has loaded, which knows its streams, and not a static copy.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_library(ANYSHARD_CUDART cudart HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
target_link_libraries(cuda_runtime INTERFACE c10_cuda ${ANYSHARD_CUDART})

add_library(kernels_cuda OBJECT
  csrc/kernels/cuda/copy_cuda.cu
  csrc/kernels/cuda/loss_rows_cuda.cu
  csrc/kernels/cuda/masked_gather_cuda.cu)
target_link_libraries(kernels_cuda PRIVATE options torch_core)
# CMake 3.25 ignores CUDA_STANDARD 20.
target_compile_options(kernels_cuda PRIVATE -std=c++20 --expt-relaxed-constexpr
  -Xcompiler=-fvisibility=hidden $<$<BOOL:${ANYSHARD_WERROR}>:--Werror=all-warnings>)
target_compile_definitions(kernels PRIVATE ANYSHARD_CUDA)
list(APPEND kernel_objects $<TARGET_OBJECTS:kernels_cuda>)
