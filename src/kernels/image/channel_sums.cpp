// The sums over all but the channel axis that batch normalization and its gradient need.
// The images are all float32 or all bfloat16.
#include <cmath>

#include "kernels/core/simd.h"
#include "kernels/core/wide.h"
#include "kernels/gemm/pairs.h"
#include "kernels/image/image.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/channel_sums.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

#ifndef ORTBRIDGE_CHANNEL_SUMS_TYPES
#define ORTBRIDGE_CHANNEL_SUMS_TYPES
namespace ortbridge::kernels {
namespace {

constexpr int64_t kWidth = 64;

// For each of up to kWidth columns, the sums of p and of p * (x - center). p is dy if there is one.
// If not, it is x - center, and the center is first set to the column's mean.
struct Block {
  const void* x;
  const void* dy;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  float center[kWidth];
  float plain[kWidth];
  float product[kWidth];
};

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

template <int Vectors, class T>
HWY_INLINE void sum_columns(Block& block, int64_t first) {
  const int64_t count = Vectors > 1 ? kLanes : block.columns - first;
  const int64_t end = block.rows * block.stride;
  const T* x = static_cast<const T*>(block.x) + first;
  const T* dy = block.dy ? static_cast<const T*>(block.dy) + first : nullptr;
  Vector center[Vectors];
  Vector plain[Vectors];
  Vector product[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    plain[v] = product[v] = splat(0);
    center[v] = dy ? load(block.center + first + v * kLanes) : splat(0);
  }
  const Vector share = splat(1.0F / static_cast<float>(block.rows));
  for (int64_t at = 0; !dy && at < end; at += block.stride) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      center[v] = hn::MulAdd(load(x + at + v * kLanes, count), share, center[v]);
  }
  for (int64_t at = 0; at < end; at += block.stride) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Vector deviation = hn::Sub(load(x + at + v * kLanes, count), center[v]);
      const Vector factor = dy ? load(dy + at + v * kLanes, count) : deviation;
      // A walk down the columns is not foreseen, so the next block's rows are fetched.
      __builtin_prefetch(x + end + at + v * kLanes, 0, 2);
      if (dy) __builtin_prefetch(dy + end + at + v * kLanes, 0, 2);
      plain[v] = hn::Add(plain[v], factor);
      product[v] = hn::MulAdd(factor, deviation, product[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    store(center[v], block.center + first + v * kLanes);
    store(plain[v], block.plain + first + v * kLanes);
    store(product[v], block.product + first + v * kLanes);
  }
}

template <class T>
void sum_block_of(Block& block) {
  int64_t first = 0;
  for (; first + 4 * kLanes <= block.columns; first += 4 * kLanes) sum_columns<4, T>(block, first);
  for (; first < block.columns; first += kLanes) sum_columns<1, T>(block, first);
}

}  // namespace

void sum_block(Block& block, DType dtype) {
  dtype == DType::bfloat16 ? sum_block_of<uint16_t>(block) : sum_block_of<float>(block);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

struct Totals {
  double plain = 0;
  double product = 0;
};

// Blocks are summed in float32 and added up in float64. Their order does not depend on timing.
class ChannelSummer {
 public:
  // `x` and `dy` are [batch, channels, ...].
  ChannelSummer(Context& context, const Tensor& x, const Tensor* dy) : context_(context) {
    require(x.rank() >= 2, "the input must have a channel axis, but its shape is ", x.shape);
    channels_ = x.shape[1];
    count_ = channels_ == 0 ? 0 : x.numel() / channels_;
    const bool planar = !channels_last(x).is_dense() && x.is_dense() && count_ / x.shape[0] >= 16;
    plane_ = planar ? count_ / x.shape[0] : 1;
    const auto ordered = [&](const Tensor& t) {
      return context.dense(planar ? t : channels_last(t));
    };
    x_ = ordered(x);
    if (dy) dy_ = ordered(*dy).as<char>();
  }

  int64_t count() const { return count_; }
  float first_of(int64_t channel) const {
    double value = 0;
    if (count_ > 0) widen(x_, channel * plane_, 1, 1, &value);
    return static_cast<float>(value);
  }

  // For each channel, the sums of p and p * (x - center), where p is dy or else x - center.
  std::vector<Totals> sum(const float* centers) const {
    std::vector<Totals> totals(channels_);
    if (count_ == 0) return totals;
    if (plane_ > 1) {
      context_.parallel_ranges(channels_, count_, [&](int64_t begin, int64_t end, int) {
        for (int64_t c = begin; c < end; ++c) totals[c] = sum_planes(c, centers[c]);
      });
      return totals;
    }
    const int64_t parts = std::clamp<int64_t>(count_ * channels_ / kLeastPart, 1,
                                              std::min<int64_t>(count_, 4 * context_.workers()));
    totals.resize(parts * channels_);
    context_.parallel_for(parts, [&](int64_t part, int) {
      sum_rows(count_ * part / parts, count_ * (part + 1) / parts, centers,
               &totals[part * channels_]);
    });
    for (int64_t i = channels_; i < parts * channels_; i += channels_) {
      for (int64_t c = 0; c < channels_; ++c) {
        totals[c].plain += totals[i + c].plain;
        totals[c].product += totals[i + c].product;
      }
    }
    return totals;
  }

 private:
  static constexpr int64_t kRows = 96;
  static constexpr int64_t kLeastPart = 32768;

  Block block_at(int64_t offset, int64_t rows, int64_t columns, int64_t stride) const {
    const int64_t bytes = offset * size_of(x_.dtype);
    return {x_.as<char>() + bytes, dy_ ? dy_ + bytes : nullptr, rows, columns, stride};
  }

  // Moves the column's sums from its own center to `center`.
  static void add(const Block& block, int64_t column, double center, Totals& totals) {
    const double shift = block.center[column] - center;
    const double plain = block.dy || std::isfinite(shift) ? block.plain[column] : 0;
    const double moved = block.dy ? 0 : shift * block.rows;
    totals.plain += plain + moved;
    totals.product += block.product[column] + (block.dy ? 0 : shift * (2 * plain + moved));
  }

  void sum_rows(int64_t begin, int64_t end, const float* centers, Totals* totals) const {
    for (int64_t row = begin; row < end; row += kRows) {
      for (int64_t c = 0; c < channels_; c += kWidth) {
        Block block = block_at(row * channels_ + c, std::min(kRows, end - row),
                               std::min(kWidth, channels_ - c), channels_);
        std::copy_n(centers + c, block.columns, block.center);
        ORTBRIDGE_DISPATCH(sum_block)(block, x_.dtype);
        for (int64_t j = 0; j < block.columns; ++j) add(block, j, centers[c + j], totals[c + j]);
      }
    }
  }

  Totals sum_planes(int64_t channel, float center) const {
    Totals totals;
    for (int64_t sample = 0; sample < count_ / plane_; ++sample) {
      for (int64_t done = 0; done < plane_;) {
        const int64_t left = plane_ - done;
        const int64_t width = std::min(left, left >= 16 * kWidth ? kWidth : 16);
        Block block = block_at((sample * channels_ + channel) * plane_ + done,
                               std::min(kRows, left / width), width, width);
        std::fill_n(block.center, width, center);
        ORTBRIDGE_DISPATCH(sum_block)(block, x_.dtype);
        for (int64_t j = 0; j < width; ++j) add(block, j, center, totals);
        done += block.rows * width;
      }
    }
    return totals;
  }

  Context& context_;
  Tensor x_;
  const char* dy_ = nullptr;
  int64_t channels_ = 0;
  int64_t count_ = 0;
  // The length of a channel's runs in memory.
  int64_t plane_ = 1;
};

// ChannelMoments(x): each channel's mean and biased variance, in one pass over memory.
class ChannelMoments : public Kernel {
 public:
  explicit ChannelMoments(const AttributeReader&) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0, operand_dtype(context));
    const ChannelSummer summer(context, x, nullptr);
    auto* means = context.output(0, DType::float32, {x.shape[1]}).as<float>();
    auto* variances = context.output(1, DType::float32, {x.shape[1]}).as<float>();
    // Deviations from one of the channel's own values keep the squares from cancelling.
    for (int64_t c = 0; c < x.shape[1]; ++c) {
      const float first = summer.first_of(c);
      means[c] = std::isfinite(first) ? first : 0;
    }
    const std::vector<Totals> totals = summer.sum(means);
    const double share = 1.0 / summer.count();
    for (int64_t c = 0; c < x.shape[1]; ++c) {
      const double shift = totals[c].plain * share;
      means[c] = static_cast<float>(means[c] + shift);
      variances[c] = static_cast<float>(std::max(totals[c].product * share - shift * shift, 0.0));
    }
  }
};

// ChannelSums(dy, x, mean): each channel's sums of dy and of dy * (x - mean).
class ChannelSums : public Kernel {
 public:
  explicit ChannelSums(const AttributeReader&) {}

  void run(Context& context) const override {
    const Tensor& dy = context.input(0, operand_dtype(context));
    const Tensor& x = context.input(1, dy.dtype);
    const Tensor mean = context.dense(context.input(2, DType::float32, 1));
    require(dy.shape == x.shape && x.rank() >= 2 && mean.shape[0] == x.shape[1], "the shapes ",
            dy.shape, ", ", x.shape, " and ", mean.shape, " do not agree");
    const std::vector<Totals> totals = ChannelSummer(context, x, &dy).sum(mean.as<float>());
    auto* plain = context.output(0, DType::float32, mean.shape).as<float>();
    auto* product = context.output(1, DType::float32, mean.shape).as<float>();
    for (int64_t c = 0; c < mean.shape[0]; ++c) {
      plain[c] = static_cast<float>(totals[c].plain);
      product[c] = static_cast<float>(totals[c].product);
    }
  }
};

const Register<ChannelMoments> kChannelMoments("ChannelMoments");
const Register<ChannelSums> kChannelSums("ChannelSums");

}  // namespace
}  // namespace ortbridge::kernels
#endif
