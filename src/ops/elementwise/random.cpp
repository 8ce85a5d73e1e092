// ops/random.py writes all of PyTorch's random operators in terms of these two.
#include "ops/elementwise/random.h"

#include "ops/definition.h"
#include "ops/registry.h"
#include "schema/random.h"

namespace ortbridge {
namespace {

Value low_half(Builder& b, Value x) { return b.bit_and(x, int64_t{0xFFFFFFFF}); }
Value high_half(Builder& b, Value x) { return low_half(b, b.shift_right(x, 32)); }

Value mix(Builder& b, Value x, const Operand& key) {
  const auto folded = [&](Value y, int bits) { return b.bit_xor(y, b.shift_right(y, bits)); };
  x = low_half(b, folded(x, 16) * random::kFirstMultiplier);
  x = low_half(b, b.bit_xor(folded(x, 15), key) * random::kSecondMultiplier);
  return folded(x, 15);
}

Value random_bits(Builder& b, Value seed, const Size& count) {
  const Value low = low_half(b, seed);
  const Value high = high_half(b, seed);
  const Value offset = mix(b, mix(b, low, random::kIndexStep), high);
  Value key = mix(b, b.bit_xor(mix(b, high, random::kFirstMultiplier), offset), low);
  Value index = b.iota(count);
  if (!count.is_constant() || count.value() > int64_t{1} << 32) {
    key = low_half(b, high_half(b, index) * random::kIndexStep + key);
    index = low_half(b, index);
  }
  return mix(b, low_half(b, index * random::kIndexStep + offset), key);
}

Values random_in_onnx(Builder& b, const Node& node) {
  const Value bits = random_bits(b, node.input(0), node.output().numel());
  Value numbers = b.cast(b.shift_right(bits, 8), DType::float32) * 0x1p-24;
  if (node.has("p")) {
    const double p = node.real("p");
    numbers = b.where(b.ge(numbers, p), p < 1 ? 1 / (1 - p) : 0.0, 0.0);
  }
  return {b.reshape(numbers, node.output().shape())};
}
// passes/fuse/inline_random.cpp turns it into a step of the Pointwise kernel.
const Define kRandom("Random", {.standard = random_in_onnx, .has_kernel = always});

// It stays whole for as long as other operators may want to take it in.
Values dropout_in_steps(Builder& b, const Node& node) {
  const Value x = node.input(0);
  return {x * dropout_factors(b, node.input(1), x.shape(), node.real("p"))};
}
const Define kDropout("Dropout", {.standard = dropout_in_steps, .has_kernel = never});

const Lowering kLowerDropout({"ortbridge.dropout"}, [](Builder& b, const Call& call) {
  const Value x = b.widen(call.tensor("x"));
  return b.fused("Dropout", {x, call.tensor("seed")}, {x.type()}, {{"p", call.real("p")}});
});

const Lowering kLowerUniform({"ortbridge.uniform"}, [](Builder& b, const Call& call) -> Values {
  return {uniform(b, call.tensor("seed"), call.result().shape)};
});

}  // namespace

Value uniform(Builder& b, Value seed, const Shape& shape) {
  return b.fused("Random", {seed}, {{DType::float32, shape}})[0];
}

Value dropout_factors(Builder& b, Value seed, const Shape& shape, double p) {
  return b.fused("Random", {seed}, {{DType::float32, shape}}, {{"p", p}})[0];
}

}  // namespace ortbridge
