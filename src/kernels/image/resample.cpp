// Resample: a linear map of an image that treats each axis by itself. Resizing, average pooling,
// mirrored padding and their gradients are all of this kind, and differ only in their taps.
#include <numeric>

#include "kernels/core/simd.h"
#include "kernels/image/image.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/resample.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

#ifndef ORTBRIDGE_RESAMPLE_TYPES
#define ORTBRIDGE_RESAMPLE_TYPES
namespace ortbridge::kernels {
namespace {

struct Term {
  int64_t source;
  float weight;
};

// A sparse matrix: output i is the sum of terms[starts[i]] up to terms[starts[i + 1]].
struct AxisMap {
  std::vector<int64_t> starts;
  std::vector<Term> terms;

  std::span<const Term> at(int64_t i) const {
    return {terms.data() + starts[i], terms.data() + starts[i + 1]};
  }
};

// With few channels, a vector holds several pixels of an output row. Each step adds one term to
// as many of its lanes as can be served by one vector of the input row.
struct Shuffles {
  static constexpr int kMostLanes = 16;
  struct Step {
    int32_t lanes[kMostLanes];  // Negative for a lane that the step leaves alone.
    float weights[kMostLanes];
    int64_t source;
    // It serves each lane from the same one, with the weight 1.
    bool is_copy;
  };

  Shuffles(const AxisMap& map, int64_t channels, int64_t width) : starts{0} {
    const int64_t count = (std::ssize(map.starts) - 1) * channels;
    for (int64_t first = 0; first < count; first += width) {
      std::vector<std::span<const Term>> pending;
      for (int64_t i = first; i < std::min(first + width, count); ++i)
        pending.push_back(map.at(i / channels));
      while (add_step(pending, first, channels, width)) {
      }
      starts.push_back(std::ssize(steps));
    }
  }

  bool add_step(std::span<std::span<const Term>> pending, int64_t first, int64_t channels,
                int64_t width) {
    const auto next = [&](size_t lane) {
      return pending[lane].empty() ? INT64_MAX
                                   : pending[lane][0].source * channels +
                                         (first + static_cast<int64_t>(lane)) % channels;
    };
    Step step{.source = INT64_MAX};
    for (size_t lane = 0; lane < pending.size(); ++lane)
      step.source = std::min(step.source, next(lane));
    if (step.source == INT64_MAX) return false;
    std::fill_n(step.lanes, kMostLanes, -1);
    step.is_copy = true;
    for (size_t lane = 0; lane < pending.size(); ++lane) {
      step.is_copy &= next(lane) - step.source == lane && pending[lane][0].weight == 1;
      if (next(lane) - step.source >= width) continue;
      step.lanes[lane] = static_cast<int32_t>(next(lane) - step.source);
      step.weights[lane] = pending[lane][0].weight;
      pending[lane] = pending[lane].subspan(1);
    }
    steps.push_back(step);
    return true;
  }

  std::vector<int64_t> starts;
  std::vector<Step> steps;
};

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

// The weighted sum of runs of `length` floats. It starts from -0, which changes no number.
HWY_INLINE void blend(const float* from, std::span<const Term> terms, int64_t length, float* to) {
  const Vector start = splat(terms.empty() ? 0.0F : -0.0F);
  for (int64_t i = 0; i < length; i += kLanes) {
    Vector sum = start;
    for (const Term& term : terms)
      sum = hn::MulAdd(load(from + term.source * length + i, length - i), splat(term.weight), sum);
    store(sum, to + i, length - i);
  }
}

}  // namespace

int64_t resample_lanes() { return kLanes; }

void resample_row(const Image& input, const float* sample, std::span<const Term> rows,
                  const AxisMap& columns, const Shuffles* shuffles, float* buffer, float* output) {
  const int64_t channels = input.channels;
  const int64_t length = input.size[2] * channels;
  const float* row = buffer;
  if (rows.size() == 1 && rows[0].weight == 1) {
    row = sample + rows[0].source * length;
  } else {
    blend(sample, rows, length, buffer);
  }
  const int64_t count = static_cast<int64_t>(columns.starts.size()) - 1;
  if (shuffles == nullptr) {
    for (int64_t x = 0; x < count; ++x) blend(row, columns.at(x), channels, output + x * channels);
    return;
  }
  const hn::RebindToSigned<Tag> di;
  const int64_t* starts = shuffles->starts.data();
  const Shuffles::Step* steps = shuffles->steps.data();
  for (int64_t i = 0; i < count * channels; i += kLanes, ++starts) {
    if (starts[1] == starts[0] + 1 && steps[starts[0]].is_copy) {
      const int64_t left = count * channels - i;
      store(load(row + steps[starts[0]].source, left), output + i, left);
      continue;
    }
    Vector sum = splat(-0.0F);
    auto touched = hn::MaskFalse(Tag());
    for (const Shuffles::Step& step : std::span(steps + starts[0], steps + starts[1])) {
      const auto order = hn::LoadU(di, step.lanes);
      const auto served = hn::RebindMask(Tag(), hn::Ge(order, hn::Zero(di)));
      const Vector terms =
          hn::TableLookupLanes(load(row + step.source, length - step.source),
                               hn::IndicesFromVec(Tag(), hn::Max(order, hn::Zero(di))));
      sum = hn::IfThenElse(served, hn::MulAdd(terms, load(step.weights), sum), sum);
      touched = hn::Or(touched, served);
    }
    store(hn::IfThenElseZero(touched, sum), output + i, count * channels - i);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

// Padding only copies, and each row of it is a few stretches of an input row. False for other maps.
bool copy_stretches(Context& context, const Image& input, const std::array<AxisMap, 3>& maps,
                    const Image& output) {
  for (const AxisMap& map : maps) {
    for (int64_t i = 0; i + 1 < std::ssize(map.starts); ++i) {
      if (map.at(i).size() != 1 || map.at(i)[0].weight != 1) return false;
    }
  }
  struct Stretch {
    int64_t source, length;
  };
  std::vector<Stretch> stretches;
  for (const Term& term : maps[2].terms) {
    const int64_t source = term.source * input.channels;
    if (stretches.empty() || stretches.back().source + stretches.back().length != source) {
      stretches.push_back({source, 0});
    }
    stretches.back().length += input.channels;
  }
  constexpr int64_t kShortest = 4;
  const int64_t length = output.size[2] * output.channels;
  if (std::ssize(stretches) * kShortest > length) return false;
  const Axes grid{output.size[0], output.size[1], 1};
  context.parallel_ranges(
      output.batch * volume(grid), length, [&](int64_t begin, int64_t end, int) {
        float* to = output.data + begin * length;
        for (Cursor row(grid, begin); begin < end; ++begin, row.advance()) {
          const Axes at{maps[0].terms[row.at[0]].source, maps[1].terms[row.at[1]].source, 0};
          const float* from = input.data + input.offset(row.sample, at);
          for (const auto [source, count] : stretches) {
            count == 1 ? void(*to = from[source]) : void(std::copy_n(from + source, count, to));
            to += count;
          }
        }
      });
  return true;
}

// Resample(x, output sizes, then indices and weights? for each axis). x is [batch, channels, ...]
// and the result is channels-last. Indices and weights are [outputs, taps]; the index -1 is no tap.
// With `transposed`, they are [inputs, taps] and say where each input goes.
class Resample : public Kernel {
 public:
  explicit Resample(const AttributeReader& attributes)
      : transposed_(attributes.integer("transposed").value_or(0) != 0) {}

  void run(Context& context) const override {
    const int axes = image_axes(context.input(0));
    const Image input = input_image(context, 0, axes);
    const Image output = output_image(
        context, {nullptr, input.batch, input_sizes(context, 1, axes), input.channels}, axes);
    if (output.pixels() == 0 || output.channels == 0) return;
    std::array<AxisMap, 3> maps;
    for (int axis = 0; axis < 3; ++axis) {
      const int given = axis - (3 - axes);
      maps[axis] = given < 0
                       ? AxisMap{{0, 1}, {{0, 1}}}
                       : read_map(context, 2 + 2 * given, input.size[axis], output.size[axis]);
    }
    if (copy_stretches(context, input, maps, output)) return;

    std::optional<Shuffles> shuffles;
    if (input.channels <= 4)
      shuffles.emplace(maps[2], input.channels, ORTBRIDGE_DISPATCH(resample_lanes)());

    const int64_t input_row = input.size[2] * input.channels;
    const int64_t output_row = output.size[2] * output.channels;
    const int64_t buffer_size = input_row + 16;
    auto* buffers = context.scratch<float>(buffer_size * context.workers());
    const Axes grid{output.size[0], output.size[1], 1};
    const int64_t rows = output.batch * volume(grid);
    const int64_t cost = output_row + input.pixels() * input.channels / rows;
    context.parallel_ranges(rows, cost, [&](int64_t begin, int64_t end, int worker) {
      std::vector<Term> sources;
      Cursor row(grid, begin);
      for (int64_t i = begin; i < end; ++i, row.advance()) {
        sources.clear();
        for (const Term& z : maps[0].at(row.at[0])) {
          for (const Term& y : maps[1].at(row.at[1]))
            sources.push_back({z.source * input.size[1] + y.source, z.weight * y.weight});
        }
        ORTBRIDGE_DISPATCH(resample_row)(input, input.data + input.offset(row.sample, {}), sources,
                                         maps[2], shuffles ? &*shuffles : nullptr,
                                         buffers + worker * buffer_size,
                                         output.data + i * output_row);
      }
    });
  }

 private:
  AxisMap read_map(Context& context, int operand, int64_t inputs, int64_t outputs) const {
    const Tensor indices = context.dense(context.input(operand, DType::int64, 2));
    const int64_t rows = transposed_ ? inputs : outputs;
    const int64_t limit = transposed_ ? outputs : inputs;
    require(indices.shape[0] == rows, "input ", operand, " must have ", rows, " rows, not ",
            indices.shape[0]);
    const float* weights = nullptr;
    if (context.has_input(operand + 1)) {
      weights =
          context.dense(context.input(operand + 1, DType::float32).broadcast_to(indices.shape))
              .as<float>();
    }
    const auto for_each_tap = [&](const auto& visit) {
      for (int64_t row = 0, i = 0; row < rows; ++row) {
        for (int64_t tap = 0; tap < indices.shape[1]; ++tap, ++i) {
          const int64_t index = indices.as<int64_t>()[i];
          require(index >= -1 && index < limit, "index ", index, " is out of range for ", limit);
          if (index < 0) continue;
          visit(transposed_ ? index : row,
                Term{transposed_ ? row : index, weights ? weights[i] : 1});
        }
      }
    };
    AxisMap map{std::vector<int64_t>(outputs + 1)};
    for_each_tap([&](int64_t output, Term) { ++map.starts[output + 1]; });
    std::partial_sum(map.starts.begin(), map.starts.end(), map.starts.begin());
    map.terms.resize(map.starts.back());
    std::vector<int64_t> next = map.starts;
    for_each_tap([&](int64_t output, Term term) { map.terms[next[output]++] = term; });
    return map;
  }

  bool transposed_;
};

const Register<Resample> kResample("Resample");

}  // namespace
}  // namespace ortbridge::kernels
#endif
