meshgrad_test_suite(RANKS 1 3 4 USES absl::log_globals dlpack::dlpack)
meshgrad_add_test(eager.three_axes RANKS 8 COMMAND $<TARGET_FILE:eager_test> --gtest_filter=RandomPrograms.OnThreeAxes)
if(MESHGRAD_HAS_CUDA)
  meshgrad_add_test(eager.cuda_on_host RANKS 2 COMMAND $<TARGET_FILE:eager_test> --gtest_filter=Cuda.*
                    ENVIRONMENT "MESHGRAD_CUDA_LIBRARY=$<TARGET_FILE:meshgrad_cuda_on_host>")
  set_tests_properties(eager.cuda_on_host PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED)
endif()

meshgrad_add_test(example.custom_op RANKS 2 COMMAND $<TARGET_FILE:custom_op>)
meshgrad_add_test(example.reshard_tour RANKS 4 COMMAND $<TARGET_FILE:reshard_tour>)
meshgrad_add_test(example.reshard_tour_log RANKS 4 COMMAND $<TARGET_FILE:reshard_tour> ENVIRONMENT MESHGRAD_V=2)
set_tests_properties(example.reshard_tour_log PROPERTIES PASS_REGULAR_EXPRESSION "rank 3. reshard .* by all_to_all")
