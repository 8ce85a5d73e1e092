// Element types, shared by the compiler and the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ortbridge {

// Numbered as in ONNX. `unsupported` stands for every type that stays in PyTorch.
enum class DType : int32_t {
  unsupported = 0,
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  bfloat16 = 16,
};

inline constexpr DType kDTypes[] = {DType::float32, DType::float64, DType::float16, DType::bfloat16,
                                    DType::int64,   DType::int32,   DType::int16,   DType::int8,
                                    DType::uint8,   DType::boolean};

// The most dimensions that a tensor may have.
inline constexpr int kMaxRank = 16;

constexpr size_t size_of(DType t) {
  switch (t) {
    case DType::float64:
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
      return 2;
    case DType::int8:
    case DType::uint8:
    case DType::boolean:
      return 1;
    default:
      return 0;
  }
}

constexpr bool is_half(DType t) { return t == DType::float16 || t == DType::bfloat16; }
constexpr bool is_float(DType t) {
  return t == DType::float32 || t == DType::float64 || is_half(t);
}
constexpr bool is_integer(DType t) {
  return size_of(t) != 0 && !is_float(t) && t != DType::boolean;
}

// PyTorch's name for the type.
constexpr std::string_view name_of(DType t) {
  switch (t) {
    case DType::float32:
      return "float32";
    case DType::float64:
      return "float64";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::int64:
      return "int64";
    case DType::int32:
      return "int32";
    case DType::int16:
      return "int16";
    case DType::int8:
      return "int8";
    case DType::uint8:
      return "uint8";
    case DType::boolean:
      return "bool";
    default:
      return "unsupported";
  }
}

constexpr DType dtype_named(std::string_view name) {
  for (DType t : kDTypes) {
    if (name_of(t) == name) return t;
  }
  return DType::unsupported;
}

}  // namespace ortbridge
