# Finds each C++ dependency in this order: already installed; a conda client on PATH; the pinned
# upstream release. The library needs only headers from all of them. Each archive's hash is the one
# in conda-forge's recipe for that release.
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
  cmake_parse_arguments(arg "" "HEADER;RECENT;CONDA;URL;SHA256" "SUFFIXES;ALSO" ${ARGN})
  find_path(folder "${arg_HEADER}" PATH_SUFFIXES ${arg_SUFFIXES} NO_CACHE)
  if(folder)
    file(STRINGS "${folder}/${arg_HEADER}" recent REGEX "${arg_RECENT}")
  endif()
  if(NOT recent)
    # Headers are the same on every platform, and linux-64 has them all.
    ortbridge_conda_package(${name} "${arg_CONDA}" CONDA_SUBDIR=linux-64 root)
    if(NOT root)
      FetchContent_Declare(${name} URL "${arg_URL}" URL_HASH SHA256=${arg_SHA256}
                           SOURCE_SUBDIR headers-only)
      FetchContent_MakeAvailable(${name})
      set(root "${${name}_SOURCE_DIR}")
    endif()
    unset(folder)
    find_path(folder "${arg_HEADER}" PATHS "${root}/include" "${root}"
              PATH_SUFFIXES ${arg_SUFFIXES} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  endif()
  add_library(deps::${name} INTERFACE IMPORTED)
  target_include_directories(deps::${name} SYSTEM INTERFACE "${folder}")
  # For `make gpu-kit`, whose machine can fetch nothing.
  cmake_path(GET arg_HEADER PARENT_PATH own)
  foreach(inner IN ITEMS "${own}" ${arg_ALSO})
    install(DIRECTORY "${folder}/${inner}/" DESTINATION "include/${inner}" COMPONENT headers
            EXCLUDE_FROM_ALL FILES_MATCHING PATTERN "*.h" PATTERN "*.inc" REGEX "/Eigen/[A-Za-z]+$")
  endforeach()
endfunction()

ortbridge_headers(onnxruntime
  HEADER onnxruntime_c_api.h RECENT "define ORT_API_VERSION (2[4-9]|[3-9][0-9])"
  SUFFIXES onnxruntime onnxruntime/core/session
  CONDA "onnxruntime-cpp=1.24.2=*cpu"
  URL https://github.com/microsoft/onnxruntime/archive/refs/tags/v1.24.2.tar.gz
  SHA256 e4f44579f0bdd06d1cc7abdb2a6740dc06ac10699d502c0f8d9576203550bd4d)
ortbridge_headers(dlpack
  HEADER dlpack/dlpack.h RECENT "define DLPACK_MINOR_VERSION ([3-9]|[1-9][0-9])"
  CONDA "dlpack=1.3"
  URL https://github.com/dmlc/dlpack/archive/v1.3.tar.gz
  SHA256 f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f)
ortbridge_headers(highway
  HEADER hwy/base.h RECENT "define HWY_MINOR ([4-9]|[1-9][0-9])"
  CONDA "libhwy=1.4.0"
  URL https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  SHA256 e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
ortbridge_headers(eigen
  HEADER Eigen/Version RECENT "define EIGEN_MAJOR_VERSION 5" SUFFIXES eigen3 ALSO unsupported
  CONDA "eigen=5.0.1"
  URL https://gitlab.com/libeigen/eigen/-/archive/5.0.1/eigen-5.0.1.tar.gz
  SHA256 e9c326dc8c05cd1e044c71f30f1b2e34a6161a3b6ecf445d56b53ff1669e3dec)

if(ORTBRIDGE_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    unset(root)
    if(NOT CMAKE_CROSSCOMPILING)
      ortbridge_conda_package(gtest "gtest=1.14.0" "" root)
    endif()
    if(root)
      find_package(GTest CONFIG REQUIRED PATHS "${root}" NO_DEFAULT_PATH)
    else()
      set(INSTALL_GTEST OFF)
      set(BUILD_GMOCK OFF)
      FetchContent_Declare(googletest
        URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
        URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
      FetchContent_MakeAvailable(googletest)
    endif()
  endif()
endif()
