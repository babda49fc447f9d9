# Smaller meshes are made of some of the ranks, so ranks outside a mesh are tested too.
meshgrad_test_suite(RANKS 8)
meshgrad_add_test(reshard.mpi_only RANKS 8 COMMAND $<TARGET_FILE:reshard_test> ENVIRONMENT MESHGRAD_NO_SHARED_MEMORY=1)
