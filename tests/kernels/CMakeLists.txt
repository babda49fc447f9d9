meshgrad_test_suite(RANKS 1 USES hwy::hwy OpenMP::OpenMP_CXX)
