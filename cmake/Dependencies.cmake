# Finds each C++ dependency in this order: already installed; a conda client on PATH; the pinned
# upstream release. The library needs only headers from all of them.
include(FetchContent)

set(ORTBRIDGE_CONDA_DIR "${CMAKE_BINARY_DIR}/conda" CACHE PATH "Where conda packages are unpacked")
find_program(ORTBRIDGE_CONDA NAMES micromamba mamba conda)

# Unpacks one conda-forge package and sets `prefix` to its folder, or to nothing if that fails.
function(ortbridge_conda_package name spec platform prefix)
  set(folder "${ORTBRIDGE_CONDA_DIR}/${name}")
  if(ORTBRIDGE_CONDA AND NOT EXISTS "${folder}/include")
    message(STATUS "Fetching ${spec} from conda-forge")
    execute_process(
      COMMAND "${CMAKE_COMMAND}" -E env ${platform} "${ORTBRIDGE_CONDA}" create -y -q -p "${folder}"
              --no-deps --override-channels -c conda-forge "${spec}"
      OUTPUT_QUIET ERROR_QUIET)
  endif()
  if(EXISTS "${folder}/include")
    set(${prefix} "${folder}" PARENT_SCOPE)
  else()
    set(${prefix} "" PARENT_SCOPE)
  endif()
endfunction()

# Defines the interface target deps::<name>. An installed HEADER counts only if it matches RECENT.
function(ortbridge_headers name)
  cmake_parse_arguments(arg "" "HEADER;RECENT;CONDA;GIT;COMMIT" "SUFFIXES" ${ARGN})
  find_path(folder "${arg_HEADER}" PATH_SUFFIXES ${arg_SUFFIXES} NO_CACHE)
  if(folder)
    file(STRINGS "${folder}/${arg_HEADER}" recent REGEX "${arg_RECENT}")
  endif()
  if(NOT recent)
    # Headers are the same on every platform, and linux-64 has them all.
    ortbridge_conda_package(${name} "${arg_CONDA}" CONDA_SUBDIR=linux-64 root)
    if(NOT root)
      FetchContent_Declare(${name} GIT_REPOSITORY "${arg_GIT}" GIT_TAG "${arg_COMMIT}"
                           GIT_SUBMODULES "" SOURCE_SUBDIR headers-only)
      FetchContent_MakeAvailable(${name})
      set(root "${${name}_SOURCE_DIR}")
    endif()
    unset(folder)
    find_path(folder "${arg_HEADER}" PATHS "${root}/include" "${root}"
              PATH_SUFFIXES ${arg_SUFFIXES} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  endif()
  add_library(deps::${name} INTERFACE IMPORTED)
  target_include_directories(deps::${name} SYSTEM INTERFACE "${folder}")
endfunction()

ortbridge_headers(onnxruntime
  HEADER onnxruntime_c_api.h RECENT "define ORT_API_VERSION (2[4-9]|[3-9][0-9])"
  SUFFIXES onnxruntime onnxruntime/core/session
  CONDA "onnxruntime-cpp=1.24.2=*cpu"
  GIT https://github.com/microsoft/onnxruntime.git COMMIT v1.24.2)
ortbridge_headers(dlpack
  HEADER dlpack/dlpack.h RECENT "define DLPACK_MINOR_VERSION ([3-9]|[1-9][0-9])"
  CONDA "dlpack=1.3"
  GIT https://github.com/dmlc/dlpack.git COMMIT v1.3)
ortbridge_headers(highway
  HEADER hwy/base.h RECENT "define HWY_MINOR ([4-9]|[1-9][0-9])"
  CONDA "libhwy=1.4.0"
  GIT https://github.com/google/highway.git COMMIT 1.4.0)

if(ORTBRIDGE_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    ortbridge_conda_package(gtest "gtest=1.14.0" "" root)
    if(root)
      find_package(GTest CONFIG REQUIRED PATHS "${root}" NO_DEFAULT_PATH)
    else()
      set(INSTALL_GTEST OFF)
      FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                           GIT_TAG v1.14.0)
      FetchContent_MakeAvailable(googletest)
    endif()
  endif()
endif()
