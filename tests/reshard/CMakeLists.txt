# Smaller meshes are made of some of the ranks, so ranks outside a mesh are tested too.
meshgrad_test_suite(RANKS 8)
