# A user's project, which knows meshgrad only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
find_package(meshgrad REQUIRED)
add_executable(tour tour.cc)
target_link_libraries(tour PRIVATE meshgrad::meshgrad)
