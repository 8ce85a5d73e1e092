#include "ir/constant.h"

#include <bit>
#include <cmath>
#include <limits>

namespace ortbridge {
namespace {

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

template <class T>
T read(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  return value;
}

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7E00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (size >= 65520) return sign | 0x7C00;
  const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
  // The leading 1, or a carry out of the fraction, adds to the exponent field.
  const auto fraction = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + fraction);
}

double from_float16(uint16_t bits) {
  const int exponent = (bits >> 10) & 0x1F;
  const int fraction = bits & 0x3FF;
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 0x1F) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

// What x86 gives for a float that no integer holds, which C++ leaves undefined.
int64_t truncated(double value) {
  return std::abs(value) < 0x1p63 ? static_cast<int64_t>(value)
                                  : std::numeric_limits<int64_t>::min();
}

}  // namespace

std::string encode(double value, DType dtype) {
  switch (dtype) {
    case DType::float64:
      return bytes_of(value);
    case DType::float32:
      return bytes_of(static_cast<float>(value));
    case DType::float16:
      return bytes_of(to_float16(static_cast<float>(value)));
    case DType::bfloat16:
      return bytes_of(to_bfloat16(static_cast<float>(value)));
    case DType::boolean:
      return bytes_of(value != 0);
    default:
      return encode(truncated(value), dtype);
  }
}

std::string encode(int64_t value, DType dtype) {
  if (dtype == DType::float32) return bytes_of(static_cast<float>(value));
  if (!is_integer(dtype)) return encode(static_cast<double>(value), dtype);
  static_assert(std::endian::native == std::endian::little);
  return bytes_of(value).substr(0, size_of(dtype));
}

double decode_real(std::string_view bytes, DType dtype) {
  switch (dtype) {
    case DType::float64:
      return read<double>(bytes);
    case DType::float32:
      return read<float>(bytes);
    case DType::float16:
      return from_float16(read<uint16_t>(bytes));
    case DType::bfloat16:
      return std::bit_cast<float>(uint32_t{read<uint16_t>(bytes)} << 16);
    default:
      return static_cast<double>(decode_integer(bytes, dtype));
  }
}

int64_t decode_integer(std::string_view bytes, DType dtype) {
  switch (dtype) {
    case DType::int64:
      return read<int64_t>(bytes);
    case DType::int32:
      return read<int32_t>(bytes);
    case DType::int16:
      return read<int16_t>(bytes);
    case DType::int8:
      return read<int8_t>(bytes);
    case DType::uint8:
    case DType::boolean:
      return read<uint8_t>(bytes);
    default:
      return truncated(decode_real(bytes, dtype));
  }
}

}  // namespace ortbridge
