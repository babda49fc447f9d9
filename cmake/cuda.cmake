# The CUDA back end: a second library, which the first loads when a GPU is wanted. Sets MESHGRAD_HAS_CUDA.
set(MESHGRAD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO to build it if nvcc and NCCL are found")
set(MESHGRAD_HAS_CUDA OFF)
if(NOT MESHGRAD_CUDA)
  return()
endif()

# Some hosts have NCCL and cuDNN only inside Python packages, which ship no unversioned library names.
macro(meshgrad_find_nvidia_library prefix name version)
  set(hints ${${prefix}_ROOT} $ENV{${prefix}_ROOT} "${CUDAToolkit_TARGET_DIR}" "${CUDAToolkit_BIN_DIR}/..")
  find_path(${prefix}_INCLUDE_DIR ${name}.h HINTS ${hints} PATH_SUFFIXES include)
  find_library(${prefix}_LIBRARY NAMES ${name} lib${name}.so.${version} NAMES_PER_DIR HINTS ${hints}
               PATH_SUFFIXES lib lib64)
endmacro()

find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  meshgrad_find_nvidia_library(NCCL nccl 2)
endif()
if(NOT (CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY))
  set(reason "it needs the CUDA toolkit 12 or later (set CUDAToolkit_ROOT) and NCCL (set NCCL_ROOT)")
  if(NOT MESHGRAD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "The CUDA back end cannot be built: ${reason}")
  endif()
  message(STATUS "The CUDA back end is left out: ${reason}")
  return()
endif()
set(MESHGRAD_HAS_CUDA ON)

macro(meshgrad_default variable)
  if(NOT DEFINED ${variable})
    set(${variable} ${ARGN})
  endif()
endmacro()
meshgrad_default(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
meshgrad_default(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
meshgrad_default(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
# Later GPUs compile sm_90's PTX when they load it.
meshgrad_default(CMAKE_CUDA_ARCHITECTURES 80-real 90)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

file(GLOB MESHGRAD_CUDA_RUNTIME_SOURCES CONFIGURE_DEPENDS runtime/cuda/*.cc)
file(GLOB MESHGRAD_CUDA_LIBRARY_CALLS CONFIGURE_DEPENDS kernels/cuda/*.cc)
file(GLOB MESHGRAD_CUDA_KERNEL_SOURCES CONFIGURE_DEPENDS kernels/cuda/*.cu)

add_library(meshgrad_cuda_runtime_options INTERFACE)
target_include_directories(meshgrad_cuda_runtime_options INTERFACE "${PROJECT_BINARY_DIR}/include/runtime")
target_include_directories(meshgrad_cuda_runtime_options SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS}
                           "${NCCL_INCLUDE_DIR}")
target_link_libraries(meshgrad_cuda_runtime_options INTERFACE meshgrad_warnings ${CMAKE_DL_LIBS})
add_library(meshgrad_cuda_options INTERFACE)
target_include_directories(meshgrad_cuda_options INTERFACE "${PROJECT_BINARY_DIR}/include/kernels")
target_link_libraries(meshgrad_cuda_options INTERFACE meshgrad_cuda_runtime_options)

# Host code only calls NVIDIA's libraries, so tests link these same objects against doubles of them.
add_library(meshgrad_cuda_runtime OBJECT ${MESHGRAD_CUDA_RUNTIME_SOURCES})
target_link_libraries(meshgrad_cuda_runtime PRIVATE meshgrad_cuda_runtime_options)
add_library(meshgrad_cuda_library_calls OBJECT ${MESHGRAD_CUDA_LIBRARY_CALLS})
target_link_libraries(meshgrad_cuda_library_calls PRIVATE meshgrad_cuda_options)

add_library(meshgrad_cuda MODULE ${MESHGRAD_CUDA_KERNEL_SOURCES})
set(nvcc_options --expt-relaxed-constexpr -Xptxas=-warn-spills -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers
    -Xfatbin=-compress-all)
if(MESHGRAD_WERROR)
  list(APPEND nvcc_options --Werror=all-warnings -Xptxas=-Werror -Xcompiler=-Werror)
endif()
target_compile_options(meshgrad_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
target_link_options(meshgrad_cuda PRIVATE LINKER:-Bsymbolic-functions LINKER:--no-undefined)
target_link_libraries(meshgrad_cuda PRIVATE "$<LINK_ONLY:meshgrad>" meshgrad_cuda_options meshgrad_cuda_runtime
                      meshgrad_cuda_library_calls CUDA::cudart CUDA::cublasLt "${NCCL_LIBRARY}")
install(TARGETS meshgrad_cuda LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")

meshgrad_find_nvidia_library(CUDNN cudnn 9)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${CUDNN_FRONTEND_ROOT} $ENV{CUDNN_FRONTEND_ROOT}
          PATH_SUFFIXES include)
if(NOT (CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUDNN_FRONTEND_INCLUDE_DIR))
  message(STATUS "Attention on a GPU takes the portable path: set CUDNN_ROOT and CUDNN_FRONTEND_ROOT to use cuDNN")
  return()
endif()
add_library(meshgrad_cudnn SHARED kernels/cuda/cudnn/fused_attention.cc)
target_include_directories(meshgrad_cudnn SYSTEM PRIVATE "${CUDNN_INCLUDE_DIR}" "${CUDNN_FRONTEND_INCLUDE_DIR}")
target_compile_definitions(meshgrad_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# It builds each graph once, so its compile time matters more than its speed.
target_compile_options(meshgrad_cudnn PRIVATE -O0 -fvisibility-inlines-hidden)
target_link_options(meshgrad_cudnn PRIVATE LINKER:--no-undefined)
target_link_libraries(meshgrad_cudnn PRIVATE meshgrad_cuda_options CUDA::cudart "${CUDNN_LIBRARY}")
install(TARGETS meshgrad_cudnn LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
