// Cumulative operators.
#include <cmath>

#include "ops/control/loop.h"
#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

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
  const Size length = x.size(-1);
  const auto round = [&](Builder& in, Value /*number*/, const Values& state) {
    const Value reach = state[0], later = state[1], place = in.iota(later.size(-1));
    const Value reaches = in.ge(place, reach), source = in.max(place - reach, 0);
    const Value earlier = gather_slices(in, later, -1, {source});
    if (!compares) {
      const Value joint = kind == "prod" ? earlier * later : log_add_exp(in, earlier, later);
      return Values{reach * 2, in.where(reaches, joint, later)};
    }
    const Value stays = ~reaches | in.isnan(later) |
                        (kind == "max" ? in.ge(later, earlier) : in.le(later, earlier));
    return Values{reach * 2, in.where(stays, later, earlier),
                  in.where(stays, state[2], gather_slices(in, state[2], -1, {source}))};
  };
  Size rounds = 0;
  for (int bit = 0; bit < 40; ++bit) rounds = rounds + less(int64_t{1} << bit, length);
  Values state{b.tensor(1, DType::int64), x};
  if (compares) state.push_back(b.expand(b.iota(length), x.shape()));
  state = repeat(b, rounds, state, round);
  return {state.begin() + 1, state.end()};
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
