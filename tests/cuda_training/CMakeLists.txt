if(NOT (MESHGRAD_HAS_CUDA AND TARGET train_gpt))
  return()
endif()

meshgrad_test_suite(USES nlohmann_json::nlohmann_json)
add_dependencies(cuda_training_test train_gpt meshgrad_cuda_on_host)
meshgrad_add_test(cuda_training RANKS 1 COMMAND $<TARGET_FILE:cuda_training_test>
                  ENVIRONMENT "MESHGRAD_CUDA_LIBRARY=$<TARGET_FILE:meshgrad_cuda_on_host>" OMP_NUM_THREADS=1)
get_filename_component(launcher_folder "${MPIEXEC_EXECUTABLE}" DIRECTORY)
set_property(TEST cuda_training PROPERTY ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${launcher_folder}"
             "PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
