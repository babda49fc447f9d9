meshgrad_test_suite(RANKS 1 USES hwy::hwy OpenMP::OpenMP_CXX)

# Each CPU picks one way to multiply bfloat16. These two run on any.
foreach(method widen pairs)
  meshgrad_add_test(kernels.${method} RANKS 1 ENVIRONMENT MESHGRAD_CPU_BFLOAT16=${method}
                    COMMAND $<TARGET_FILE:kernels_test> --gtest_filter=*Products*:*Attention*)
endforeach()
