meshgrad_test_suite(RANKS 1 2 3)
meshgrad_add_test(runtime.mpi_only RANKS 3 COMMAND $<TARGET_FILE:runtime_test> ENVIRONMENT MESHGRAD_NO_SHARED_MEMORY=1)
