meshgrad_cuda_test_suite(RANKS 1)
if(NOT MESHGRAD_HAS_CUDA)
  return()
endif()

# These keep the allocator's cache, since memory that is reused too early is one of the things to catch.
function(add_transport_test name ranks)
  meshgrad_add_cuda_test(cuda_backend.${name} RANKS ${ranks} COMMAND $<TARGET_FILE:cuda_backend_test>
                         --gtest_filter=*Transports* ENVIRONMENT ${ARGN})
endfunction()
add_transport_test(nccl 3)
add_transport_test(nccl_forced_on_one_gpu 2 MESHGRAD_CUDA_ON_HOST_GPUS=1 MESHGRAD_CUDA_TRANSPORT=nccl
                   MESHGRAD_CUDA_ON_HOST_OTHERS_FIRST=1)
add_transport_test(shared_gpu 3 MESHGRAD_CUDA_ON_HOST_GPUS=2 MESHGRAD_SYNC_SENDS=1)
