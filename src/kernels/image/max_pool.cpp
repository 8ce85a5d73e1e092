// Max pooling and its gradient. Operands have PyTorch's shapes; images come out channels-last.
#include <limits>

#include "kernels/core/simd.h"
#include "kernels/gemm/pairs.h"
#include "kernels/image/image.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/max_pool.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

#ifndef ORTBRIDGE_MAX_POOL_TYPES
#define ORTBRIDGE_MAX_POOL_TYPES
namespace ortbridge::kernels {
namespace {

// The part of a window that lies inside the image, along one axis.
struct Span {
  int64_t first;
  int64_t end;
};

struct Pooling {
  Image input;
  Image output;
  int64_t* indices = nullptr;
  Axes dilation{1, 1, 1};
  std::array<std::vector<Span>, 3> spans;
};

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

// As in PyTorch, the first of equal values wins, and the last NaN.
template <bool WithIndices, class T>
HWY_INLINE void pool_pixel(const T* sample, std::span<const int32_t> window, int32_t first,
                           int64_t channels, float* output, int64_t* indices) {
  const hn::RebindToSigned<Tag> di;
  const hn::Repartition<int64_t, Tag> wide;
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vector best = splat(-std::numeric_limits<float>::infinity());
    auto place = hn::Set(di, first);
    for (const int32_t pixel : window) {
      const Vector value = load(sample + pixel * channels + c, channels - c);
      const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
      best = hn::IfThenElse(wins, value, best);
      if (WithIndices) place = hn::IfThenElse(hn::RebindMask(di, wins), hn::Set(di, pixel), place);
    }
    store(best, output + c, channels - c);
    if (!WithIndices) continue;
    int64_t few[kLanes];
    int64_t* to = c + kLanes <= channels ? indices + c : few;
    hn::StoreU(hn::PromoteLowerTo(wide, place), wide, to);
    hn::StoreU(hn::PromoteUpperTo(wide, place), wide, to + kLanes / 2);
    if (to == few) std::copy_n(few, channels - c, indices + c);
  }
}

template <class T>
void pool_pixels_of(const Pooling& p, const T* input, int64_t begin, int64_t end) {
  const Axes size = p.input.size;
  const int64_t channels = p.input.channels;
  std::vector<int32_t> window;
  Cursor point(p.output.size, begin);
  for (int64_t pixel = begin; pixel < end; ++pixel, point.advance()) {
    const Span zs = p.spans[0][point.at[0]];
    const Span ys = p.spans[1][point.at[1]];
    const Span xs = p.spans[2][point.at[2]];
    window.clear();
    for (int64_t z = zs.first; z < zs.end; z += p.dilation[0]) {
      for (int64_t y = ys.first; y < ys.end; y += p.dilation[1]) {
        for (int64_t x = xs.first; x < xs.end; x += p.dilation[2])
          window.push_back(static_cast<int32_t>((z * size[1] + y) * size[2] + x));
      }
    }
    const auto first = static_cast<int32_t>((zs.first * size[1] + ys.first) * size[2] + xs.first);
    const T* sample = input + p.input.offset(point.sample, {});
    float* output = p.output.data + pixel * channels;
    if (p.indices) {
      pool_pixel<true>(sample, window, first, channels, output, p.indices + pixel * channels);
    } else {
      pool_pixel<false>(sample, window, first, channels, output, nullptr);
    }
  }
}

}  // namespace

void pool_pixels(const Pooling& p, int64_t begin, int64_t end) {
  if (p.input.halves) return pool_pixels_of(p, p.input.halves, begin, end);
  pool_pixels_of(p, p.input.data, begin, end);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

// Writes the maxima, and their places in their image if the node has a second output.
void pool(Context& context, Pooling& p, const Axes& size, int axes,
          const std::function<Span(int, int64_t)>& span_at) {
  require(Dims(p.input.size).product() <= std::numeric_limits<int32_t>::max(),
          "an image must have fewer than 2^31 pixels");
  p.output = output_image(context, {nullptr, p.input.batch, size, p.input.channels}, axes);
  if (context.output_count() > 1)
    p.indices = context.output(1, DType::int64, p.output.shape(axes)).as<int64_t>();
  if (p.output.pixels() == 0 || p.output.channels == 0) return;
  for (int axis = 0; axis < 3; ++axis) {
    for (int64_t i = 0; i < size[axis]; ++i) p.spans[axis].push_back(span_at(axis, i));
  }
  const int64_t cost = p.input.channels * (1 + p.input.pixels() / p.output.pixels());
  context.parallel_ranges(p.output.pixels(), cost, [&](int64_t begin, int64_t end, int) {
    ORTBRIDGE_DISPATCH(pool_pixels)(p, begin, end);
  });
}

// MaxPool(x), with ONNX's attributes. x may be bfloat16; the maxima are float32.
class MaxPool : public Kernel {
 public:
  explicit MaxPool(const AttributeReader& attributes)
      : window_(attributes),
        kernel_(last_axes(window_attribute(attributes, "kernel_shape", window_.axes, 1).data(),
                          window_.axes, 1)),
        ceil_mode_(attributes.integer("ceil_mode").value_or(0) != 0) {}

  void run(Context& context) const override {
    Pooling p{.input = input_image(context, 0, window_.axes, operand_dtype(context)),
              .dilation = window_.dilation};
    const Axes size = window_.places(p.input.size, kernel_, ceil_mode_);
    pool(context, p, size, window_.axes, [&](int axis, int64_t i) {
      const int64_t step = window_.dilation[axis];
      const int64_t start = i * window_.stride[axis] - window_.pad_before[axis];
      return Span{start < 0 ? (start % step + step) % step : start,
                  std::min(start + (kernel_[axis] - 1) * step + 1, p.input.size[axis])};
    });
  }

 private:
  Sliding window_;
  Axes kernel_;
  bool ceil_mode_;
};

// AdaptiveMaxPool(x, output sizes).
class AdaptiveMaxPool : public Kernel {
 public:
  explicit AdaptiveMaxPool(const AttributeReader&) {}

  void run(Context& context) const override {
    const int axes = image_axes(context.input(0));
    Pooling p{.input = input_image(context, 0, axes)};
    const Axes size = input_sizes(context, 1, axes);
    pool(context, p, size, axes, [&](int axis, int64_t i) {
      const int64_t length = p.input.size[axis];
      return Span{i * length / size[axis], ((i + 1) * length + size[axis] - 1) / size[axis]};
    });
  }
};

// Unpool(values, indices, output sizes): zeros, with each value added at its place in its image.
// With `overwrite`, the last value for a place is kept instead.
class Unpool : public Kernel {
 public:
  explicit Unpool(const AttributeReader& attributes)
      : overwrite_(attributes.integer("overwrite").value_or(0) != 0) {}

  void run(Context& context) const override {
    const int axes = image_axes(context.input(0));
    const Image values = input_image(context, 0, axes);
    const Tensor indices = context.dense(channels_last(context.input(1, DType::int64, axes + 2)));
    require(indices.shape == values.shape(axes), "the indices must have the shape ",
            context.input(0).shape, ", not ", context.input(1).shape);
    const int64_t channels = values.channels;
    const Image output = output_image(
        context, {nullptr, values.batch, input_sizes(context, 2, axes), channels}, axes);
    if (values.batch == 0 || channels == 0) return;
    // Samples are cut, at whole cache lines, only if there are too few for the threads.
    constexpr int64_t kLine = 16;
    const int64_t lines = (channels + kLine - 1) / kLine;
    const int64_t cuts = std::min(lines, (context.workers() + values.batch - 1) / values.batch);
    const int64_t cost = volume(output.size) * channels / cuts;
    context.parallel_ranges(values.batch * cuts, cost, [&](int64_t begin, int64_t end, int) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t cut = task % cuts;
        scatter(values, indices.as<int64_t>(), output, task / cuts, lines * cut / cuts * kLine,
                std::min(channels, lines * (cut + 1) / cuts * kLine));
      }
    });
  }

 private:
  void scatter(const Image& values, const int64_t* indices, const Image& output, int64_t sample,
               int64_t first, int64_t end) const {
    const int64_t channels = values.channels;
    const int64_t places = volume(output.size);
    const float* from = values.data + values.offset(sample, {});
    indices += values.offset(sample, {});
    float* to = output.data + output.offset(sample, {});
    // Pixels are cleared just before they are needed, so that they are still in the cache.
    int64_t cleared = 0;
    const auto clear_up_to = [&](int64_t limit) {
      for (; cleared < limit; ++cleared)
        std::fill(to + cleared * channels + first, to + cleared * channels + end, 0.0F);
    };
    for (int64_t pixel = volume(values.size); pixel > 0; --pixel) {
      for (int64_t c = first; c < end; ++c) {
        const int64_t place = indices[c];
        if (static_cast<uint64_t>(place) >= cleared) [[unlikely]] {
          require(place >= 0 && place < places, "index ", place,
                  " is out of range for an image of ", places, " pixels");
          clear_up_to(std::min(places, place + 16));
        }
        float& target = to[place * channels + c];
        target = overwrite_ ? from[c] : target + from[c];
      }
      from += channels;
      indices += channels;
    }
    clear_up_to(places);
  }

  bool overwrite_;
};

const Register<MaxPool> kMaxPool("MaxPool");
const Register<AdaptiveMaxPool> kAdaptiveMaxPool("AdaptiveMaxPool");
const Register<Unpool> kUnpool("Unpool");

}  // namespace
}  // namespace ortbridge::kernels
#endif
