cmake_minimum_required(VERSION 3.25)
project(anyshard LANGUAGES CXX)

option(ANYSHARD_EXTENSION "Build anyshard._C" ON)
option(ANYSHARD_TESTS "Build the C++ tests" OFF)
option(ANYSHARD_WERROR "Treat compiler warnings as errors" OFF)
option(ANYSHARD_UNITY "Compile each layer that includes torch as one file" ON)
set(ANYSHARD_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where torch has CUDA and nvcc is found")
set(ANYSHARD_SANITIZE "" CACHE STRING "The value of -fsanitize, as in address,undefined")
set(ANYSHARD_TORCH_DIR "" CACHE PATH "The torch package to build against")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT EXISTS "${ANYSHARD_TORCH_DIR}/include/ATen")
  message(FATAL_ERROR "Set ANYSHARD_TORCH_DIR to torch's package folder, or build with `pip install .`")
endif()
if(ANYSHARD_SANITIZE)
  add_compile_options(-fsanitize=${ANYSHARD_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${ANYSHARD_SANITIZE})
endif()

find_package(Threads REQUIRED)
# Without OpenMP, at::parallel_for is silently serial.
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_compile_options(options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fno-plt>
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${ANYSHARD_WERROR}>>:-Werror>)
target_link_libraries(options INTERFACE Threads::Threads)

# find_package(Torch) would demand a CUDA toolkit of a CUDA build, even for CPU code.
add_library(torch_core INTERFACE)
target_include_directories(torch_core SYSTEM INTERFACE
  ${ANYSHARD_TORCH_DIR}/include ${ANYSHARD_TORCH_DIR}/include/torch/csrc/api/include)
target_link_directories(torch_core INTERFACE ${ANYSHARD_TORCH_DIR}/lib)
target_link_libraries(torch_core INTERFACE c10 torch_cpu)
if(ANYSHARD_SANITIZE)
  # To optimise torch's templates with the checks in them takes longer than the tests run.
  target_compile_options(torch_core INTERFACE -O0)
endif()

# Torch's headers are most of the build time, so a layer that includes them is one compilation.
function(add_torch_layer name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC options torch_core)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${ANYSHARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# Everything that needs no torch.
add_library(core STATIC
  csrc/layout/adaptive_pool.cpp
  csrc/layout/balance.cpp
  csrc/layout/dealing.cpp
  csrc/layout/gather_plan.cpp
  csrc/layout/halo.cpp
  csrc/layout/holding.cpp
  csrc/layout/plan.cpp
  csrc/layout/ring.cpp
  csrc/layout/runs.cpp
  csrc/layout/shape.cpp
  csrc/layout/tiles.cpp
  csrc/layout/view.cpp
  csrc/layout/wording.cpp
  csrc/kernels/cpu/copy_cpu.cpp
  csrc/kernels/cpu/strided_copy_cpu.cpp
  csrc/comm/handshake/header_digest.cpp
  csrc/comm/handshake/header.cpp
  csrc/comm/serial_queue.cpp
  csrc/comm/p2p/channel.cpp
  csrc/comm/p2p/duplex.cpp
  csrc/comm/p2p/pairs.cpp
  csrc/comm/transport/shm/board.cpp
  csrc/comm/transport/shm/chunks.cpp
  csrc/comm/transport/shm/direct_reads.cpp
  csrc/comm/transport/shm/peer_memory.cpp
  csrc/comm/transport/shm/segment.cpp
  csrc/comm/transport/shm/shm_transport.cpp)
target_link_libraries(core PUBLIC options)

add_torch_layer(kernels
  csrc/kernels/attention.cpp
  csrc/kernels/copy.cpp
  csrc/kernels/decoding.cpp
  csrc/kernels/device_fingerprint.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/divergence.cpp
  csrc/kernels/fingerprint.cpp
  csrc/kernels/halo.cpp
  csrc/kernels/indices.cpp
  csrc/kernels/keyed_draws.cpp
  csrc/kernels/loss_rows.cpp
  csrc/kernels/masked_gather.cpp
  csrc/kernels/moments.cpp
  csrc/kernels/output.cpp
  csrc/kernels/packed.cpp
  csrc/kernels/plan.cpp
  csrc/kernels/product.cpp
  csrc/kernels/reduce.cpp
  csrc/kernels/row_totals.cpp
  csrc/kernels/resample.cpp
  csrc/kernels/sampling.cpp
  csrc/kernels/scans.cpp
  csrc/kernels/top_indices.cpp
  csrc/kernels/vector_norm.cpp
  csrc/kernels/cpu/masked_gather_cpu.cpp)
target_link_libraries(kernels PUBLIC core OpenMP::OpenMP_CXX)

# The hot loops, once for each set of vector instructions. The baseline comes first: where these
# objects share an inline function, the linker keeps the first copy, and that must run anywhere.
set(capabilities DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND capabilities AVX2 AVX512)
endif()
set(flags_AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
set(kernel_objects $<TARGET_OBJECTS:kernels>)
foreach(capability IN LISTS capabilities)
  add_library(kernels_${capability} OBJECT csrc/kernels/cpu/vector_kernels.cpp)
  target_link_libraries(kernels_${capability} PRIVATE options torch_core)
  target_compile_definitions(kernels_${capability} PRIVATE
    CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  # GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
  target_compile_options(kernels_${capability} PRIVATE ${flags_${capability}}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  list(APPEND kernel_objects $<TARGET_OBJECTS:kernels_${capability}>)
endforeach()

include(tools/cuda.cmake)

if(ANYSHARD_EXTENSION)
  # With backend/, which needs the same headers.
  add_torch_layer(comm
    csrc/comm/handshake/agreement.cpp
    csrc/comm/device/audits.cpp
    csrc/comm/device/backend_route.cpp
    csrc/comm/handshake/claims.cpp
    csrc/comm/collectives/collectives.cpp
    csrc/comm/group.cpp
    csrc/comm/device/late_values.cpp
    csrc/comm/transport/links.cpp
    csrc/comm/handshake/meeting.cpp
    csrc/comm/handshake/meeting_claims.cpp
    csrc/comm/handshake/meeting_headers.cpp
    csrc/comm/collectives/nest.cpp
    csrc/comm/handshake/origin.cpp
    csrc/comm/handshake/pace.cpp
    csrc/comm/run.cpp
    csrc/comm/shared_tensors.cpp
    csrc/comm/trace.cpp
    csrc/comm/transport/gloo/gloo_transport.cpp
    csrc/comm/transport/gloo/hosts_transport.cpp
    csrc/comm/device/movement.cpp
    csrc/comm/transport/gloo/parcels.cpp
    csrc/comm/p2p/relay.cpp
    csrc/comm/p2p/backend_mail.cpp
    csrc/comm/p2p/swap.cpp
    csrc/process_group/backend.cpp
    csrc/process_group/listed.cpp
    csrc/process_group/messages.cpp
    csrc/process_group/reductions.cpp
    csrc/process_group/work.cpp)
  add_torch_layer(autograd
    csrc/autograd/aliases.cpp
    csrc/autograd/backward_pass.cpp
    csrc/autograd/collective_operators.cpp
    csrc/autograd/collectives.cpp
    csrc/autograd/device_pass.cpp
    csrc/autograd/devices.cpp
    csrc/autograd/divergence.cpp
    csrc/autograd/empty_views.cpp
    csrc/autograd/halo.cpp
    csrc/autograd/head.cpp
    csrc/autograd/head_chunks.cpp
    csrc/autograd/link.cpp
    csrc/autograd/loss_rows.cpp
    csrc/autograd/masked_gather.cpp
    csrc/autograd/move.cpp
    csrc/autograd/node.cpp
    csrc/autograd/operator.cpp
    csrc/autograd/packed.cpp
    csrc/autograd/pairs.cpp
    csrc/autograd/products.cpp
    csrc/autograd/ring_attention.cpp
    csrc/autograd/ring_blocks.cpp
    csrc/autograd/ring_pass.cpp
    csrc/autograd/standardize.cpp)
  # The three folders that include Python's headers.
  add_torch_layer(bindings
    csrc/dispatch/aten_calls.cpp
    csrc/dispatch/executor.cpp
    csrc/dispatch/invocation.cpp
    csrc/dispatch/labels.cpp
    csrc/dispatch/methods.cpp
    csrc/dispatch/operands.cpp
    csrc/dispatch/origins.cpp
    csrc/dispatch/steps.cpp
    csrc/dispatch/writes.cpp
    csrc/patches/frameless.cpp
    csrc/patches/intercept.cpp
    csrc/patches/shortcuts.cpp
    csrc/bindings/arguments.cpp
    csrc/bindings/collectives.cpp
    csrc/bindings/compiled.cpp
    csrc/bindings/devices.cpp
    csrc/bindings/errors.cpp
    csrc/bindings/fully_sharded.cpp
    csrc/bindings/group.cpp
    csrc/bindings/interrupts.cpp
    csrc/bindings/kernels.cpp
    csrc/bindings/layout.cpp
    csrc/bindings/module.cpp
    csrc/bindings/origins.cpp
    csrc/bindings/pairs.cpp
    csrc/bindings/patches.cpp
    csrc/bindings/sequence.cpp
    csrc/bindings/sharded.cpp
    csrc/bindings/vocab.cpp
    csrc/bindings/windows.cpp)

  # pybind11 comes from torch's include folder: it has to be the one that torch was built with.
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  target_link_libraries(bindings PUBLIC Python::Module torch_python)
  Python_add_library(_C MODULE WITH_SOABI
    $<TARGET_OBJECTS:bindings> $<TARGET_OBJECTS:autograd> $<TARGET_OBJECTS:comm> ${kernel_objects})
  target_link_libraries(_C PRIVATE core torch_core cuda_runtime torch_python OpenMP::OpenMP_CXX)
  # `import torch` has loaded its libraries by then, so the module needs no path to them.
  set_target_properties(_C PROPERTIES LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)
endif()

if(ANYSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
