cmake_minimum_required(VERSION 3.26)
project(ortbridge LANGUAGES CXX)

option(ORTBRIDGE_TESTS "Build the C++ tests" OFF)
option(ORTBRIDGE_PYTHON "Build the Python module" ON)
set(ORTBRIDGE_SANITIZE "" CACHE STRING "Sanitizers for the C++ tests: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Only kernels and the runtime are hot. The rest builds in half the time at -O1.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

include(cmake/Dependencies.cmake)
find_package(Threads REQUIRED)

# Operators, lowerings and passes register themselves, so they are linked as objects.
function(ortbridge_objects name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PUBLIC src)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                         -Wno-sign-compare -Wno-psabi)
endfunction()

ortbridge_objects(kernels src/kernels)
target_link_libraries(kernels PUBLIC deps::highway PRIVATE deps::eigen)
target_compile_definitions(kernels PUBLIC HWY_HEADER_ONLY)
target_compile_options(kernels PRIVATE -O2 -fno-math-errno)
# For Arm, GCC would move a tile's loads ahead of its products, and run out of registers.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(kernels PRIVATE -fno-schedule-insns)
endif()

# The custom-operator library. It needs neither Python nor PyTorch.
# Nor does it need CUDA: it loads the driver and NVRTC when a graph on a GPU first asks for them.
ortbridge_objects(library src/ort_ops)
file(READ src/ort_ops/cuda/codegen/prelude.cuh prelude)
file(CONFIGURE OUTPUT generated/cuda_prelude.inc CONTENT "R\"cuda(@prelude@)cuda\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/ort_ops/cuda/codegen/prelude.cuh)
target_include_directories(library PRIVATE "${CMAKE_BINARY_DIR}/generated")
target_link_libraries(library PUBLIC deps::onnxruntime)
target_compile_options(library PRIVATE -O2)
add_library(ortbridge_ops SHARED)
target_link_libraries(ortbridge_ops PRIVATE kernels library Threads::Threads ${CMAKE_DL_LIBS})
# Sessions keep pointers into the library after ONNX Runtime has closed it.
# Apple's loader never unloads one that has thread-local variables.
if(NOT APPLE)
  target_link_options(ortbridge_ops PRIVATE -Wl,-z,nodelete -Wl,--no-undefined)
endif()
# It has one name on every system, as it is only ever loaded by its path.
set_target_properties(ortbridge_ops PROPERTIES SUFFIX .so)
install(TARGETS ortbridge_ops EXPORT ortbridge LIBRARY DESTINATION ortbridge)
# find_package(ortbridge) finds this under the prefix, which for a wheel is site-packages.
set_target_properties(ortbridge_ops PROPERTIES EXPORT_NAME ops)
install(EXPORT ortbridge NAMESPACE ortbridge:: FILE ortbridge-config.cmake
        DESTINATION ortbridge/cmake)

ortbridge_objects(compiler src/ir src/onnx src/ops src/passes src/plan)
# Half the time of these many small files would go on the standard library's headers.
target_precompile_headers(compiler PRIVATE <algorithm> <cmath> <numeric> <unordered_map>
                          src/ops/registry.h src/ops/definition.h)
target_precompile_headers(kernels PRIVATE <cmath> <cstring> src/kernels/core/operator.h)
# GCC 12 crashes on <arm_sve.h> after a precompiled header.
set_source_files_properties(src/kernels/gemm/micro/sve_tile.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

if(ORTBRIDGE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)

  ortbridge_objects(runtime src/runtime src/bindings/handoff)
  target_link_libraries(runtime PUBLIC deps::onnxruntime deps::dlpack Python::Module)
  target_compile_options(runtime PRIVATE -O2)

  file(GLOB bindings CONFIGURE_DEPENDS src/bindings/*.cpp)
  if(SKBUILD_SABI_COMPONENT) # From Python 3.12 on, one wheel serves all.
    target_compile_definitions(runtime PRIVATE Py_LIMITED_API=0x030C0000)
    set(abi STABLE_ABI)
  endif()
  nanobind_add_module(_core ${abi} NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
  target_link_libraries(_core PRIVATE compiler runtime ortbridge_ops Threads::Threads
                        ${CMAKE_DL_LIBS})
  set_target_properties(_core PROPERTIES
                        INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
  install(TARGETS _core LIBRARY DESTINATION ortbridge)
endif()

if(ORTBRIDGE_TESTS)
  # The kernels' tests also link alone, for an emulator.
  ortbridge_objects(kernel_tests tests/cpp/kernels)
  set_target_properties(kernel_tests PROPERTIES EXCLUDE_FROM_ALL ON)
  target_link_libraries(kernel_tests PUBLIC kernels GTest::gtest GTest::gtest_main)
  target_precompile_headers(kernel_tests PRIVATE <gtest/gtest.h> <random>)
  add_executable(ortbridge_kernel_tests EXCLUDE_FROM_ALL)
  target_link_libraries(ortbridge_kernel_tests PRIVATE kernel_tests kernels)

  file(GLOB tests CONFIGURE_DEPENDS tests/cpp/ir/*.cpp tests/cpp/runtime/*.cpp)
  add_executable(ortbridge_tests EXCLUDE_FROM_ALL ${tests} src/runtime/arena.cpp)
  target_link_libraries(ortbridge_tests PRIVATE kernel_tests kernels compiler)

  add_library(test_plugin MODULE EXCLUDE_FROM_ALL tests/providers/plugin.cpp)
  target_link_libraries(test_plugin PRIVATE deps::onnxruntime)

  # The example has a build of its own. This tells clang-tidy how it is compiled.
  file(GLOB examples examples/run_exported/*.cpp)
  add_library(example OBJECT EXCLUDE_FROM_ALL ${examples})
  target_compile_definitions(example PRIVATE ORTBRIDGE_OPS_LIBRARY="")
  target_link_libraries(example PRIVATE deps::onnxruntime)
  if(ORTBRIDGE_SANITIZE)
    set(sanitize -fsanitize=${ORTBRIDGE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
    target_compile_options(kernels PUBLIC ${sanitize})
    target_link_options(kernels PUBLIC ${sanitize})
    if(NOT ORTBRIDGE_SANITIZE STREQUAL "thread") # The compiler has no threads.
      target_compile_options(compiler PRIVATE ${sanitize})
    endif()
  endif()
endif()
