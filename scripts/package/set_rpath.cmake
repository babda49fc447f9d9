# cmake -DFILE=... -DRPATH=... -P set_rpath.cmake: replaces a program's or a library's search path with a shorter one.
file(RPATH_SET FILE "${FILE}" NEW_RPATH "${RPATH}")
