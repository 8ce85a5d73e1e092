// ResampleLine(x [rows, n], [m], step?) -> [rows, m] {rule, transposed, window}
//
// Resizes or pools long rows. Resample's table of taps would be many times larger than they are, so
// the taps are worked out here, a block at a time. `step` is the inputs for each output. `window`
// is the kernel, the stride and the padding of a pool. With `transposed`, this is the gradient.
#include <cmath>

#include "kernels/core/choice.h"
#include "kernels/image/image.h"

namespace ortbridge::kernels {
namespace {

enum class Rule { nearest, nearest_exact, linear, corners, mean, mean_with_padding, adaptive };
constexpr std::string_view kRules[] = {"nearest", "nearest_exact",     "linear",  "corners",
                                       "mean",    "mean_with_padding", "adaptive"};

// An output is input `first` times `weight`, plus the sum from `next` up to `end` times `rest`.
struct Taps {
  int64_t first, next, end;
  float weight, rest;
};

struct Line {
  Rule rule;
  int64_t inputs, outputs;
  float step;
  int64_t kernel, stride, padding;

  // Coordinates are float32, as in PyTorch.
  Taps at(int64_t i) const {
    const auto place = static_cast<float>(i);
    switch (rule) {
      case Rule::nearest:
        return {pixel(place * step), 0, 0, 1, 0};
      case Rule::nearest_exact:
        return {pixel((place + 0.5F) * step), 0, 0, 1, 0};
      case Rule::linear:
        // Rounded once, as PyTorch's fused multiply-add does.
        return blend(i, static_cast<float>(std::max(double{step} * (place + 0.5F) - 0.5, 0.0)));
      case Rule::corners:
        return blend(i, step * place);
      case Rule::adaptive: {
        const int64_t first = i * inputs / outputs, end = ((i + 1) * inputs - 1) / outputs + 1;
        return mean(first, end, end - first);
      }
      default: {
        const int64_t start = i * stride - padding;
        const int64_t stop = std::min(start + kernel, inputs + padding);
        const int64_t first = std::max<int64_t>(start, 0), end = std::min(stop, inputs);
        return mean(first, end, rule == Rule::mean ? end - first : stop - start);
      }
    }
  }

  int64_t pixel(float source) const {
    return std::min(static_cast<int64_t>(std::min(source, 0x1p62F)), inputs - 1);
  }

  Taps blend(int64_t i, float source) const {
    if (inputs == outputs) return {i, 0, 0, 1, 0};
    const int64_t first = pixel(source), next = std::min(first + 1, inputs - 1);
    const float fraction = std::clamp(source - static_cast<float>(first), 0.0F, 1.0F);
    return {first, next, next + 1, 1 - fraction, fraction};
  }

  static Taps mean(int64_t first, int64_t end, int64_t divisor) {
    const float weight = 1 / static_cast<float>(divisor);
    return {first, first + 1, end, weight, weight};
  }
};

float gather(const Taps& taps, const float* from) {
  float sum = -0.0F;
  for (int64_t j = taps.next; j < taps.end; ++j) sum += from[j];
  return from[taps.first] * taps.weight + sum * taps.rest;
}

void scatter(const Taps& taps, float value, float* to) {
  to[taps.first] += value * taps.weight;
  for (int64_t j = taps.next; j < taps.end; ++j) to[j] += value * taps.rest;
}

class ResampleLine : public Kernel {
 public:
  explicit ResampleLine(const AttributeReader& attributes)
      : rule_(choice<Rule>(attributes, "rule", kRules)),
        transposed_(attributes.integer("transposed").value_or(0) != 0),
        window_(is_pool() ? window_attribute(attributes, "window", 3, 0)
                          : std::vector<int64_t>{1, 1, 0}) {}

  void run(Context& context) const override {
    const Tensor x = context.dense(context.input(0, DType::float32, 2));
    const int64_t rows = x.shape[0], given = x.shape[1], made = input_sizes(context, 1, 1)[2];
    const Tensor y = context.output(0, DType::float32, {rows, made});
    if (y.numel() == 0) return;
    const Line line = transposed_ ? line_of(context, made, given) : line_of(context, given, made);
    if (transposed_) {
      context.parallel_ranges(rows, given + made, [&](int64_t begin, int64_t end, int) {
        std::fill_n(y.as<float>() + begin * made, (end - begin) * made, 0.0F);
        walk(line, 0, given, begin, end, [&](const Taps& taps, int64_t row, int64_t i) {
          scatter(taps, x.as<float>()[row * given + i], y.as<float>() + row * made);
        });
      });
      return;
    }
    context.parallel_ranges(made, rows * (given / made + 4), [&](int64_t begin, int64_t end, int) {
      walk(line, begin, end, 0, rows, [&](const Taps& taps, int64_t row, int64_t i) {
        y.as<float>()[row * made + i] = gather(taps, x.as<float>() + row * given);
      });
    });
  }

 private:
  bool is_pool() const { return rule_ == Rule::mean || rule_ == Rule::mean_with_padding; }

  Line line_of(Context& context, int64_t inputs, int64_t outputs) const {
    Line line{rule_, inputs, outputs, 0, window_[0], window_[1], window_[2]};
    require(Dims{inputs, outputs + 1}.product() > 0, "a row must not be empty");
    if (is_pool()) {
      require(line.padding < line.kernel &&
                  Dims{std::max<int64_t>(outputs - 1, 0), line.stride}.product() <
                      inputs + line.padding,
              "each of ", outputs, " windows must meet a row of ", inputs);
    } else if (rule_ != Rule::adaptive) {
      line.step = *context.input(2, DType::float32, 0).as<float>();
      require(std::isfinite(line.step) && line.step >= 0, "the step cannot be ", line.step);
    }
    return line;
  }

  template <class Visit>
  static void walk(const Line& line, int64_t begin, int64_t end, int64_t first_row, int64_t end_row,
                   const Visit& visit) {
    constexpr int64_t kBlock = 512;
    Taps taps[kBlock];
    for (int64_t start = begin; start < end; start += kBlock) {
      const int64_t count = std::min(kBlock, end - start);
      for (int64_t i = 0; i < count; ++i) taps[i] = line.at(start + i);
      for (int64_t row = first_row; row < end_row; ++row) {
        for (int64_t i = 0; i < count; ++i) visit(taps[i], row, start + i);
      }
    }
  }

  Rule rule_;
  bool transposed_;
  std::vector<int64_t> window_;
};

const Register<ResampleLine> kResampleLine("ResampleLine");

}  // namespace
}  // namespace ortbridge::kernels
