# meshgrad_add_cuda_test(NAME RANKS n COMMAND ... [ENVIRONMENT a=b ...]): one ctest entry whose GPU is the sanitized
# host back end. ASan is preloaded and not linked, so that the same program can also run on a real GPU.
function(meshgrad_add_cuda_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "RANKS" "COMMAND;ENVIRONMENT")
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libasan.so OUTPUT_VARIABLE asan
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  # Open MPI's and UCX's memory hooks would patch over ASan's own.
  meshgrad_add_test(${name} RANKS ${test_RANKS} COMMAND env "LD_PRELOAD=${asan}" ${test_COMMAND}
                    ENVIRONMENT "MESHGRAD_CUDA_LIBRARY=$<TARGET_FILE:meshgrad_cuda_sanitized>"
                                ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0
                                UBSAN_OPTIONS=print_stacktrace=1 OMPI_MCA_memory=^patcher UCX_MEM_EVENTS=no
                                ${test_ENVIRONMENT})
endfunction()

# meshgrad_cuda_test_suite(RANKS 1 4 [USES targets...]): like meshgrad_test_suite, for tests of Device::kCuda. The
# allocator's cache is off, so that ASan sees each tensor's exact size. Without the CUDA toolkit it does nothing.
function(meshgrad_cuda_test_suite)
  if(NOT MESHGRAD_HAS_CUDA)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 0 suite "" "" "RANKS;USES")
  get_filename_component(folder "${CMAKE_CURRENT_SOURCE_DIR}" NAME)
  meshgrad_test_suite(USES ${suite_USES})
  add_dependencies(${folder}_test meshgrad_cuda_sanitized)
  foreach(ranks IN LISTS suite_RANKS)
    meshgrad_add_cuda_test(${folder}.np${ranks} RANKS ${ranks} COMMAND $<TARGET_FILE:${folder}_test>
                           ENVIRONMENT MESHGRAD_CUDA_NO_CACHE=1)
  endforeach()
endfunction()
