// Fourier transforms along the last axis, not normalized. A complex tensor is two real ones here:
// see python/ortbridge/capture/complex/.
#include <bit>

#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Values fft(Builder& b, const Call& call) {
  return b.fused("Fft", {call.tensor("real"), call.tensor("imaginary")},
                 {call.result(0), call.result(1)}, {{"inverse", int64_t{call.flag("inverse")}}});
}

Values rfft(Builder& b, const Call& call) {
  return b.fused("Fft", {call.tensor("real")}, {call.result(0), call.result(1)});
}

Values irfft(Builder& b, const Call& call) {
  return b.fused("Fft",
                 {call.tensor("real"), call.tensor("imaginary"), b.sizes({call.size("length")})},
                 {call.result()}, {{"inverse", 1}});
}

// The forward transform of all bins. `imaginary` may be null.
Values dft(Builder& b, Value real, Value imaginary) {
  const Size length = real.size(-1);
  const Size rows = product({real.shape().begin(), real.shape().end() - 1});
  // For other lengths, ONNX Runtime's angles are too coarse in float32.
  const bool is_exact = length.is_constant() && std::has_single_bit<uint64_t>(length.value());
  const DType dtype = is_exact ? real.dtype() : DType::float64;
  Values parts;
  for (Value part : {real, imaginary}) {
    if (part) parts.push_back(b.reshape(b.cast(part, dtype), {rows, length, 1}));
  }
  const Value spectrum = b.onnx("DFT", {b.concat(parts, 2)}, {dtype, {rows, length, 2}});
  return {b.reshape(b.select(spectrum, 2, 0), real.shape()),
          b.reshape(b.select(spectrum, 2, 1), real.shape())};
}

Values fft_in_onnx(Builder& b, const Node& node) {
  Value real = node.input(0), imaginary = node.input(1);
  const Size length = node.output().size(-1);
  if (!imaginary) {
    const Values all = dft(b, real, {});
    return {b.slice(all[0], -1, 0, length), b.slice(all[1], -1, 0, length)};
  }
  if (node.input(2)) {
    // A real signal's upper bins are the conjugates of its lower ones.
    const Value bins = b.iota(length), mirrored = length - bins;
    const int last = real.rank() - 1;
    real = gather_slices(b, real, last, {b.min(bins, mirrored)});
    imaginary = gather_slices(b, imaginary, last, {b.min(bins, mirrored)});
    imaginary = b.where(b.eq(bins, 0) | b.eq(bins, mirrored), 0,
                        b.where(b.lt(bins, mirrored), imaginary, -imaginary));
  }
  if (node.integer("inverse", 0) == 0) return dft(b, real, imaginary);
  // With the parts swapped before and after, the transform is the inverse one, and is not scaled.
  const Values swapped = dft(b, imaginary, real);
  return node.input(2) ? Values{swapped[1]} : Values{swapped[1], swapped[0]};
}

bool has_kernel(const Node& node) { return !is_half(node.output().dtype()); }

const Define kDefinition("Fft", {.standard = fft_in_onnx, .has_kernel = has_kernel});
const Lowering kFft({"ortbridge.fft"}, fft);
const Lowering kRfft({"ortbridge.rfft"}, rfft);
const Lowering kIrfft({"ortbridge.irfft"}, irfft);

}  // namespace
}  // namespace ortbridge
