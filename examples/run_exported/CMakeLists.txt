cmake_minimum_required(VERSION 3.26)
project(run_exported LANGUAGES CXX)

# This finds ONNX Runtime's headers, or fetches them. In your own project, add their folder.
include(../../cmake/Dependencies.cmake)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(run_exported main.cpp)
target_compile_features(run_exported PRIVATE cxx_std_20)
target_link_libraries(run_exported PRIVATE deps::onnxruntime "${ONNXRUNTIME_LIBRARY}")
