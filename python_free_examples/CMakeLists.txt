# The text that train_gpt learns when it is given none: the manual and the public headers.
file(GLOB manual CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
list(TRANSFORM MESHGRAD_LAYERS APPEND "/*.h" OUTPUT_VARIABLE header_patterns)
list(TRANSFORM header_patterns PREPEND "${PROJECT_SOURCE_DIR}/")
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${header_patterns})
list(FILTER headers EXCLUDE REGEX "/(internal|cpu|cuda)/")
list(TRANSFORM headers PREPEND "${PROJECT_SOURCE_DIR}/")
add_custom_command(
  OUTPUT default_text.cc
  COMMAND ${CMAKE_COMMAND} "-DFILES=${headers};${manual}" -DOUTPUT=default_text.cc -P "${CMAKE_CURRENT_SOURCE_DIR}/gpt/embed_text.cmake"
  DEPENDS ${headers} ${manual} gpt/embed_text.cmake
  VERBATIM)

file(GLOB gpt_sources CONFIGURE_DEPENDS gpt/*.cc)
add_library(meshgrad_gpt STATIC ${gpt_sources} default_text.cc)
target_include_directories(meshgrad_gpt PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(meshgrad_gpt PUBLIC meshgrad PRIVATE meshgrad_warnings nlohmann_json::nlohmann_json absl::flags
                      absl::flags_parse absl::flags_usage absl::strings absl::str_format)

# Each source here is a program.
file(GLOB programs CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS programs)
  get_filename_component(program "${source}" NAME_WE)
  add_executable(${program} "${source}")
  target_link_libraries(${program} PRIVATE meshgrad meshgrad_warnings)
  install(TARGETS ${program})
endforeach()

# Nothing refers to the library that defines --v and --vmodule, so the linker must be told to keep it.
target_link_libraries(train_gpt PRIVATE meshgrad_gpt absl::log_flags)
target_link_options(train_gpt PRIVATE LINKER:--no-as-needed)
