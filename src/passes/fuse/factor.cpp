#include "passes/fuse/factor.h"

#include "passes/pattern.h"

namespace ortbridge {

std::optional<Scaled> split_factor(Value x) {
  static const Pattern operand;
  static const Pattern number = any_number();
  static const Pattern scaled = (operand * number) | (operand / number);
  const std::optional<Match> found = match(scaled, x);
  if (!found || (*found)[operand].type() != x.type()) return std::nullopt;
  const double constant = found->number(number);
  if (!(constant >= 1e-3 && constant <= 1e3)) return std::nullopt;
  return Scaled{(*found)[operand], x.made_by("pointwise.div") ? 1 / constant : constant};
}

}  // namespace ortbridge
