cmake_minimum_required(VERSION 3.26)
project(run_exported LANGUAGES CXX)

# This finds ONNX Runtime's headers, or fetches them. In your own project, add their folder.
include(../../cmake/Dependencies.cmake)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

# Give CMAKE_PREFIX_PATH the prefix of `cmake --install`, or the folder that holds the Python package.
find_package(ortbridge CONFIG REQUIRED)

add_executable(run_exported main.cpp)
add_executable(decode decode.cpp)
target_compile_definitions(decode PRIVATE ORTBRIDGE_OPS_LIBRARY="$<TARGET_FILE:ortbridge::ops>")
foreach(program run_exported decode)
  target_compile_features(${program} PRIVATE cxx_std_20)
  target_link_libraries(${program} PRIVATE deps::onnxruntime "${ONNXRUNTIME_LIBRARY}")
endforeach()
