# Tests of the executor that runs CUDA kernels on the CPU: it must expose the mistakes that it is there to find.
if(NOT MESHGRAD_HAS_CUDA)
  return()
endif()

add_executable(simt_test simt_test.cc walk_test.cc ../cuda_on_host/simt.cc)
target_compile_options(simt_test PRIVATE -O0)
target_link_libraries(simt_test PRIVATE meshgrad_cuda_on_host_options meshgrad_sanitizers GTest::gtest_main)
meshgrad_add_test(simt RANKS 1 COMMAND $<TARGET_FILE:simt_test> --gtest_brief=1
                  ENVIRONMENT ASAN_OPTIONS=detect_leaks=0:symbolize=0)
