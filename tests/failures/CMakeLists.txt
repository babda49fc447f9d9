foreach(program IN ITEMS scenarios adopting_application)
  add_executable(failures_${program} ${program}.cc)
  target_link_libraries(failures_${program} PRIVATE meshgrad_test_options)
endforeach()
target_link_libraries(failures_adopting_application PRIVATE MPI::MPI_CXX)

foreach(group IN ITEMS errors deadlines mismatches numbers adoption training)
  meshgrad_add_test(failures.${group} RANKS 1
                    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/jobs_test.sh" "${MPIEXEC_EXECUTABLE}"
                            "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" ${group}
                    ENVIRONMENT OMP_NUM_THREADS=1 OMPI_MCA_mpi_yield_when_idle=1)
endforeach()
