#include "ops/promotion.h"

namespace ortbridge {
namespace {

struct Claim {
  DType dtype;
  // 0 for a number, 1 for a tensor of rank 0, and 2 for any other.
  int weight;
  int kind() const { return is_float(dtype) ? 2 : (is_integer(dtype) ? 1 : 0); }
};

Claim claim_of(const Call& call, std::string_view name) {
  const Operand operand = call.operand(name);
  if (const auto* value = std::get_if<Value>(&operand.held)) {
    return {value->dtype(), value->rank() == 0 ? 1 : 2};
  }
  return {std::holds_alternative<double>(operand.held) ? call.default_float() : DType::int64, 0};
}

}  // namespace

DType result_type(const Call& call, std::string_view first, std::string_view second) {
  const Claim a = claim_of(call, first);
  const Claim b = claim_of(call, second);
  if (a.kind() != b.kind()) return a.kind() > b.kind() ? a.dtype : b.dtype;
  if (a.weight != b.weight) return a.weight > b.weight ? a.dtype : b.dtype;
  return promote(a.dtype, b.dtype);
}

Lower unary(const std::function<Value(Builder&, Value)>& function) {
  return [function](Builder& b, const Call& call) -> Values {
    return {function(b, promoted(b, call, call.name_at(0)))};
  };
}

Lower binary(const std::function<Value(Builder&, Value, Value)>& function) {
  return [function](Builder& b, const Call& call) -> Values {
    return {function(b, promoted(b, call, call.name_at(0)), promoted(b, call, call.name_at(1)))};
  };
}

}  // namespace ortbridge
