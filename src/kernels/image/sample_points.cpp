// Weighted sums of pixels that are chosen point by point, and their gradients: grid sampling.
// Images are [batch, channels, pixels]. Indices and weights are [taps, batch, points], and the
// index -1 is no tap.
#include "kernels/core/simd.h"
#include "kernels/image/image.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/sample_points.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

#ifndef ORTBRIDGE_SAMPLE_POINTS_TYPES
#define ORTBRIDGE_SAMPLE_POINTS_TYPES
namespace ortbridge::kernels {
namespace {

struct Sampling {
  Image pixels;
  Image points;
  const int64_t* indices = nullptr;
  float* weights = nullptr;
  int64_t taps = 0;

  // The channels of the pixel that entry `at` of the indices names, or null.
  float* pixel(int64_t sample, int64_t at) const {
    const int64_t index = indices[at];
    if (index < -1 || index >= pixels.size[2])
      fail("index ", int64_t{index}, " is out of range for ", int64_t{pixels.size[2]}, " pixels");
    return index < 0 ? nullptr : pixels.data + (sample * pixels.size[2] + index) * pixels.channels;
  }
};

enum class Unknown { points, pixels, weights };

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace lanes;

// `kVectors` vectors of each point's channels, from `first` on. Only the last may be partly full.
template <int kVectors>
void sum_taps(const Sampling s, int64_t sample, int64_t begin, int64_t end, int64_t first) {
  const int64_t count = s.points.pixels(), rest = s.points.channels - first;
  const auto width = [&](int v) { return v + 1 < kVectors ? kLanes : rest - v * kLanes; };
  for (int64_t i = begin; i < end; ++i) {
    Vector sums[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[v] = splat(0);
    for (int64_t at = i; at < s.taps * count; at += count) {
      const float* pixel = s.pixel(sample, at);
      if (pixel == nullptr) continue;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[v] =
            hn::MulAdd(load(pixel + first + v * kLanes, width(v)), splat(s.weights[at]), sums[v]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      store(sums[v], s.points.data + i * s.points.channels + first + v * kLanes, width(v));
  }
}

// The sum of point * weight * pixel, differentiated by `unknown`, over some points.
void sample_points(const Sampling s, Unknown unknown, int64_t begin, int64_t end) {
  const int64_t channels = s.points.channels;
  const int64_t count = s.points.pixels();
  // Gradients take a few points at a time, tap by tap, so that no sum waits for the store before
  // it.
  constexpr int64_t kPoints = 32;
  for (int64_t first = begin, last = 0; first < end; first = last) {
    const int64_t sample = first / s.points.size[2];
    last = std::min({first + kPoints, end, (sample + 1) * s.points.size[2]});
    if (unknown == Unknown::points) {
      int64_t c = 0;
      for (; c + 3 * kLanes < channels; c += 4 * kLanes) sum_taps<4>(s, sample, first, last, c);
      for (; c + kLanes < channels; c += 2 * kLanes) sum_taps<2>(s, sample, first, last, c);
      if (c < channels) sum_taps<1>(s, sample, first, last, c);
      continue;
    }
    for (int64_t tap = 0; tap < s.taps; ++tap) {
      for (int64_t i = first, at = tap * count + first; i < last; ++i, ++at) {
        const float* point = s.points.data + i * channels;
        float* pixel = s.pixel(sample, at);
        if (unknown == Unknown::weights) {
          Vector sum = splat(0);
          for (int64_t c = 0; pixel && c < channels; c += kLanes)
            sum = hn::MulAdd(load(point + c, channels - c), load(pixel + c, channels - c), sum);
          s.weights[at] = hn::ReduceSum(Tag(), sum);
          continue;
        }
        if (pixel == nullptr) continue;
        const float weight = s.weights[at];
        int64_t c = 0;
        for (; c + kLanes <= channels; c += kLanes)
          store(hn::MulAdd(load(point + c), splat(weight), load(pixel + c)), pixel + c);
        for (; c < channels; ++c) pixel[c] += point[c] * weight;
      }
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

// SamplePoints(indices, weights, pixels) gives the points, channels-last.
// SpreadPoints(indices, weights, points, [number of pixels]) gives the pixels, channels-last.
// SamplePointsWeightGrad(indices, points, pixels) gives the weights.
template <Unknown Wanted>
class SamplePoints : public Kernel {
 public:
  explicit SamplePoints(const AttributeReader&) {}

  void run(Context& context) const override {
    const Tensor indices = context.dense(context.input(0, DType::int64, 3));
    const Image given = input_image(context, 2, 1);
    const Image points{nullptr, indices.shape[1], {1, 1, indices.shape[2]}, given.channels};
    Sampling s{given, given, indices.as<int64_t>(), nullptr, indices.shape[0]};
    if (Wanted == Unknown::weights) {
      s.points = input_image(context, 1, 1);
      s.weights = context.output(0, DType::float32, indices.shape).as<float>();
    } else {
      s.weights =
          context.dense(context.input(1, DType::float32).broadcast_to(indices.shape)).as<float>();
    }
    if (Wanted == Unknown::points) s.points = output_image(context, points, 1);
    if (Wanted == Unknown::pixels) {
      s.pixels.size = input_sizes(context, 3, 1);
      s.pixels = output_image(context, s.pixels, 1);
    }
    require(s.points.has_shape_of(points) && s.pixels.batch == points.batch,
            "the images do not suit indices of shape ", indices.shape);

    const int64_t cost = s.taps * std::max<int64_t>(points.channels, 8);
    if (Wanted != Unknown::pixels) {
      context.parallel_ranges(points.pixels(), cost, [&](int64_t begin, int64_t end, int) {
        ORTBRIDGE_DISPATCH(sample_points)(s, Wanted, begin, end);
      });
      return;
    }
    // The points of one sample may meet at a pixel, so one thread takes them all.
    const int64_t count = points.size[2];
    context.parallel_ranges(points.batch, cost * count, [&](int64_t begin, int64_t end, int) {
      std::fill(s.pixels.data + s.pixels.offset(begin, {}),
                s.pixels.data + s.pixels.offset(end, {}), 0.0F);
      ORTBRIDGE_DISPATCH(sample_points)(s, Wanted, begin * count, end * count);
    });
  }
};

const Register<SamplePoints<Unknown::points>> kSamplePoints("SamplePoints");
const Register<SamplePoints<Unknown::pixels>> kSpreadPoints("SpreadPoints");
const Register<SamplePoints<Unknown::weights>> kWeightGrad("SamplePointsWeightGrad");

}  // namespace
}  // namespace ortbridge::kernels
#endif
