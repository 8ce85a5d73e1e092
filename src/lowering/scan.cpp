// Cumulative operators.
#include <cmath>

#include "lowering/definition.h"
#include "lowering/reduction.h"
#include "lowering/registry.h"

namespace ortbridge {
namespace {

Values scan(Builder& b, const std::string& kind, Value x, int axis) {
  const Value lines = x.rank() == 0 ? b.flatten(b.widen(x)) : b.move_axis(b.widen(x), axis, -1);
  std::vector<Type> types{lines.type()};
  if (kind == "max" || kind == "min") types.push_back({DType::int64, lines.shape()});
  Values results = b.fused("Scan", {lines}, types, {{"kind", kind}});
  for (Value& result : results) {
    result = x.rank() == 0 ? b.reshape(result, {}) : b.move_axis(result, -1, axis);
  }
  return results;
}

Value log_add_exp(Builder& b, Value x, Value y) {
  const Value top = b.max(x, y);
  return b.where(b.eq(b.abs(top), HUGE_VAL), top, top + b.log1p(b.exp(-b.abs(x - y))));
}

Values scan_in_onnx(Builder& b, const Node& node) {
  const std::string& kind = node.text("kind");
  Value x = node.input(0);
  const bool compares = node.outputs.size() == 2;
  if (!compares) x = b.cast(x, is_float(x.dtype()) ? DType::float64 : DType::int64);
  if (kind == "sum") return {b.onnx("CumSum", {x, b.tensor(-1, DType::int64)}, x.type())};

  // ONNX has no other scan. Each round doubles the stretch that an element stands for.
  const int64_t length = x.size(-1).value();
  Value index = b.expand(b.iota(length), x.shape());
  for (int64_t reach = 1; reach < length; reach *= 2) {
    const auto earlier = [&](Value v) { return b.slice(v, -1, 0, length - reach); };
    const auto later = [&](Value v) { return b.slice(v, -1, reach, length - reach); };
    const auto update = [&](Value& v, Value rest) {
      v = b.concat({b.slice(v, -1, 0, reach), rest}, -1);
    };
    const Value first = earlier(x), second = later(x);
    if (compares) {
      const Value wins =
          b.isnan(second) | (kind == "max" ? b.ge(second, first) : b.le(second, first));
      update(index, b.where(wins, later(index), earlier(index)));
      update(x, b.where(wins, second, first));
    } else {
      update(x, kind == "prod" ? first * second : log_add_exp(b, first, second));
    }
  }
  return {x, index};
}

Lower cumulative(const char* kind) {
  return [kind](Builder& b, const Call& call) {
    const Value x = b.cast(call.tensor("self"), call.result().dtype);
    return scan(b, kind, x, call.axis("dim", x.rank()));
  };
}

const Define kScan("Scan", {.standard = scan_in_onnx, .has_kernel = always});
const Lowering kCumsum({"aten.cumsum"}, cumulative("sum"));
const Lowering kCumprod({"aten.cumprod"}, cumulative("prod"));
const Lowering kCummax({"aten.cummax"}, cumulative("max"));
const Lowering kCummin({"aten.cummin"}, cumulative("min"));
const Lowering kLogcumsumexp({"aten.logcumsumexp", "aten._logcumsumexp"}, cumulative("logsumexp"));

}  // namespace

Value cumsum(Builder& b, Value x, int axis) {
  return scan(b, "sum", is_float(x.dtype()) ? x : b.cast(x, DType::int64), axis)[0];
}

Value cumprod(Builder& b, Value x, int axis) {
  return scan(b, "prod", is_float(x.dtype()) ? x : b.cast(x, DType::int64), axis)[0];
}

}  // namespace ortbridge
