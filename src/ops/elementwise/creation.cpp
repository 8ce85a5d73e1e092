// Operators that make a tensor from numbers.
#include <cmath>

#include <algorithm>

#include "ops/registry.h"

namespace ortbridge {
namespace {

Lower filled_with(int value) {
  return [value](Builder& b, const Call& call) {
    return Values{b.tensor(value, call.result().dtype)};
  };
}

const Lowering kZeros({"aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero",
                       "aten._efficientzerotensor", "aten.empty", "aten.empty_like",
                       "aten.new_empty", "aten.empty_strided", "aten.new_empty_strided",
                       "aten.empty_permuted", "prims.empty_strided", "prims.empty_permuted"},
                      filled_with(0));
const Lowering kOnes({"aten.ones", "aten.ones_like", "aten.new_ones"}, filled_with(1));

// PyTorch raises for a number that the dtype cannot hold, and does so best itself.
Values filled_from(Builder& b, const Call& call, std::string_view name) {
  const DType dtype = call.result().dtype;
  const Operand fill = call.operand(name);
  const Value value = b.tensor(fill, dtype);
  if (!call.is_tensor(name) && value.scalar()) {
    const double wanted = call.real(name);
    const double held = *value.scalar();
    // A negative number wraps into uint8.
    const bool fits = dtype == DType::uint8 ? std::abs(wanted) <= 255
                      : is_integer(dtype)   ? std::abs(held - wanted) < 1
                                            : std::isfinite(held) || !std::isfinite(wanted);
    unsupported_if(!fits && dtype != DType::boolean, "a number out of range");
  }
  return {value};
}

const Lowering kFull({"aten.full", "aten.full_like", "aten.new_full", "prims.full"},
                     [](Builder& b, const Call& call) {
                       return filled_from(b, call, "fill_value");
                     });
const Lowering kFill({"aten.fill", "prims.fill"},
                     [](Builder& b, const Call& call) { return filled_from(b, call, "value"); });
const Lowering kScalar({"aten.scalar_tensor", "prims.scalar_tensor"},
                       [](Builder& b, const Call& call) { return filled_from(b, call, "s"); });

// 0, 1, ... for each element. A count that is worked out in floats is a symbol of its own, which
// nothing else may tell.
Value places_in_range(Builder& b, const Call& call) {
  const Size& length = call.result().shape[0];
  std::vector<std::string> symbols;
  length.collect_symbols(symbols);
  if (std::ranges::none_of(symbols, [](const auto& name) { return name.starts_with("("); }) ||
      !call.has("end")) {
    return b.iota(length);
  }
  const auto number = [&](const char* name, double absent) {
    return call.has(name) ? call.operand(name, DType::float64) : b.tensor(absent, DType::float64);
  };
  const Value count = b.ceil((number("end", 0) - number("start", 0)) / number("step", 1));
  return b.onnx("Range",
                {b.tensor(0, DType::int64), b.cast(count, DType::int64), b.tensor(1, DType::int64)},
                {DType::int64, {length}});
}

// PyTorch steps through floats in float64.
Values arange(Builder& b, const Call& call) {
  const Type& type = call.result();
  const DType work = is_float(type.dtype) ? DType::float64 : DType::int64;
  const Value index = places_in_range(b, call);
  const Value start = call.has("start") ? call.operand("start", work) : b.tensor(0, work);
  const Value step = call.has("step") ? call.operand("step", work) : b.tensor(1, work);
  if (start.scalar() == 0.0 && step.scalar() == 1.0) return {index};
  return {b.cast(index, work) * step + start};
}
const Lowering kArange({"aten.arange", "prims.iota"}, arange);

Values eye(Builder& b, const Call& call) {
  const Shape& shape = call.result().shape;
  return {b.eq(b.iota(shape[0], 0, 2), b.iota(shape[1], 1, 2))};
}
const Lowering kEye({"aten.eye"}, eye);

// A tensor that the traced program holds, in row-major order.
const Lowering kConstant({"ortbridge.constant"}, [](Builder& b, const Call& call) {
  return Values{b.constant(call.result(), call.text("bytes"))};
});

}  // namespace
}  // namespace ortbridge
