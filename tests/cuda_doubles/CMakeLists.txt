# Tests that look inside the doubles, or make them misbehave. They link the host back end, so they never see a GPU.
if(NOT MESHGRAD_HAS_CUDA)
  return()
endif()

meshgrad_test_suite(USES meshgrad_cuda_sanitized meshgrad_cuda_options)
# Kept out of bin/, whose suites are packaged.
set_target_properties(cuda_doubles_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
# A linker with its own sysroot cannot find the libraries that these libraries use.
target_link_options(cuda_doubles_test PRIVATE LINKER:--allow-shlib-undefined)
if(TARGET meshgrad_cudnn)
  target_sources(cuda_doubles_test PRIVATE cudnn/graph_test.cc)
  target_link_libraries(cuda_doubles_test PRIVATE meshgrad_cudnn)
endif()

function(add_doubles_test name ranks filter)
  meshgrad_add_cuda_test(cuda_doubles.${name} RANKS ${ranks} COMMAND $<TARGET_FILE:cuda_doubles_test>
                         --gtest_filter=${filter} ENVIRONMENT MESHGRAD_CUDA_ON_HOST_MIB=64 ${ARGN})
endfunction()
add_doubles_test(np1 1 -Peers.*:Debugging.*)
add_doubles_test(debugging 1 Debugging.* MESHGRAD_CUDA_SYNC=1)
add_doubles_test(np2 2 Peers.* MESHGRAD_TIMEOUT=3)
