# Writes OUTPUT, a C++ source in which gpt::default_text() returns the contents of FILES.
set(text "")
foreach(path IN LISTS FILES)
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND text "\n    \"${escaped}\"")
endforeach()
file(WRITE "${OUTPUT}" "#include <string_view>\nnamespace gpt {\nstd::string_view default_text() {\n  return${text};\n}\n}\n")
