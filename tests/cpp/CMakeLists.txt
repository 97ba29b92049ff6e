# tools/fetch_googletest.sh puts GoogleTest's source in ANYSHARD_GOOGLETEST_DIR.
set(ANYSHARD_GOOGLETEST_DIR "" CACHE PATH "GoogleTest's source; by default an installed one is used")
if(ANYSHARD_GOOGLETEST_DIR)
  set(BUILD_GMOCK OFF CACHE BOOL "" FORCE)
  add_subdirectory(${ANYSHARD_GOOGLETEST_DIR} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0 -fno-sanitize=undefined)  # for a quicker build
else()
  find_package(GTest REQUIRED)
endif()

# No torch in here, so ThreadSanitizer sees all of it.
add_executable(core_test
  copy_test.cpp gather_plan_test.cpp header_test.cpp layout_test.cpp pairs_test.cpp sequence_test.cpp shm_test.cpp)
target_link_libraries(core_test PRIVATE core GTest::gtest_main)
add_test(NAME core COMMAND core_test)

add_executable(kernels_test kernels_test.cpp cuda_on_host_test.cpp ${kernel_objects})
target_link_libraries(kernels_test PRIVATE core torch_core cuda_runtime OpenMP::OpenMP_CXX GTest::gtest)
# Either copy of libgomp will do, so CMake need not order the two.
set_target_properties(kernels_test PROPERTIES SKIP_BUILD_RPATH ON)
target_link_options(kernels_test PRIVATE LINKER:-rpath,${ANYSHARD_TORCH_DIR}/lib)
foreach(capability IN LISTS capabilities)
  add_test(NAME kernels_${capability} COMMAND kernels_test ${capability} --gtest_filter=-CudaOnHost.*)
  set_tests_properties(kernels_${capability} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
add_test(NAME cuda_on_host COMMAND kernels_test DEFAULT --gtest_filter=CudaOnHost.*)

add_custom_target(cpp_tests DEPENDS core_test kernels_test)
