// Reduce (x) -> y, extra?
//
// Reduces `axes`, which stay as dimensions of size 1. `kind` is one of
//   sum, prod        integers and bool give int64; a sum of bfloat16 gives float32
//   mean, squares    floats only; `squares` is the sum of squares
//   variance         divides by the count less `correction`; the extra output is the mean
//   max, min         pass NaN on; for bool they are `any` and `all`
//   argmax, argmin   one axis; the extra output is the first index of y, or of a NaN
#include "kernels/reduce/reduce.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "kernels/core/choice.h"
#include "kernels/core/walk.h"
#include "kernels/core/wide.h"

namespace ortbridge::kernels {
namespace {

enum class Kind { sum, prod, mean, squares, variance, max, min, argmax, argmin };
constexpr std::string_view kKinds[] = {"sum", "prod", "mean",   "squares", "variance",
                                       "max", "min",  "argmax", "argmin"};

// The most elements that are widened at a time, and that a float32 column sum spans.
constexpr int64_t kTile = 128;
constexpr int64_t kMostLines = 1024;

// The most elements of a contiguous line that are summed to one float32.
constexpr int64_t kLongestLine = 16384;

bool seeks_largest(Kind kind) { return kind == Kind::max || kind == Kind::argmax; }

Fold fold_of(Kind kind) {
  if (kind == Kind::sum || kind == Kind::mean || kind == Kind::variance) return Fold::sum;
  return kind == Kind::squares ? Fold::squares : seeks_largest(kind) ? Fold::max : Fold::min;
}

bool has_vectors(const Tensor& x) {
  return x.dtype == DType::float32 || x.dtype == DType::bfloat16;
}

Patch patch_of(const Tensor& x, int64_t offset, int64_t width, int64_t line_stride, int64_t length,
               int64_t step) {
  return {x.as<char>() + offset * size_of(x.dtype),
          width,
          line_stride,
          length,
          step,
          x.dtype == DType::bfloat16};
}

// Orders dimensions from the widest stride to the narrowest, so that memory is read in order.
Walk walk_in_memory_order(const Tensor& x, std::vector<int> axes, const Dims& output_strides) {
  std::ranges::sort(
      axes, [&](int a, int b) { return std::pair(x.strides[a], b) > std::pair(x.strides[b], a); });
  Dims shape, from, to;
  for (const int axis : axes) {
    shape.push_back(x.shape[axis]);
    from.push_back(x.strides[axis]);
    to.push_back(output_strides[axis]);
  }
  return {shape, {from, to}};
}

// A task reduces one chunk of the reduced positions for one band of neighbouring lines. Both
// follow from the shape alone, so that results do not depend on the number of threads.
struct Plan {
  Plan(const Tensor& x, const Tensor& y, const std::vector<int>& kept_axes,
       const std::vector<int>& reduced_axes)
      : results(walk_in_memory_order(x, kept_axes, y.strides)),
        kept(results),
        reduced(walk_in_memory_order(x, reduced_axes, x.strides)) {
    keep_short_runs(x, kept_axes, reduced_axes);
    constexpr int64_t kTaskElements = 32768;
    constexpr int64_t kEnoughTasks = 32;
    const int64_t count = std::max<int64_t>(reduced.count(), 1);
    by_columns = kept.run_length() > 1 && kept.steps()[0] > 0 &&
                 (kept.steps()[0] < reduced.steps()[0] || reduced.run_length() == 1);
    band = by_columns ? kMostLines : std::clamp<int64_t>(kTaskElements / count, 1, kMostLines);
    bands = (kept.count() + band - 1) / band;
    const int64_t least = std::max(kTile, kTaskElements / std::min(band, kept.count()));
    chunk = std::max(least, count / std::max<int64_t>(kEnoughTasks / bands, 1));
    chunks = (count + chunk - 1) / chunk;
  }

  // Many short runs, such as the channels of one group in a channels-last image, would fill no
  // vector. Each place in the run then gets a line of its own.
  void keep_short_runs(const Tensor& x, std::vector<int> kept_axes, std::vector<int> reduced_axes) {
    constexpr int64_t kShort = 64, kMany = 8;
    const int64_t run = reduced.run_length();
    if (reduced.steps()[0] != 1 || run >= kShort || kept.steps()[0] != run ||
        reduced.count() < kMany * run) {
      return;
    }
    std::erase_if(reduced_axes, [&](int axis) {
      if (x.strides[axis] < run) kept_axes.push_back(axis);
      return x.strides[axis] < run;
    });
    kept = walk_in_memory_order(x, kept_axes, x.strides);
    reduced = walk_in_memory_order(x, reduced_axes, x.strides);
    parts = kept.count() / results.count();
  }

  // How many elements go into a result.
  int64_t terms() const { return reduced.count() * parts; }

  Walk results;  // Of the input and the output.
  Walk kept;     // The lines, of which `parts` in a row make one result.
  Walk reduced;
  int64_t parts = 1;
  bool by_columns;
  int64_t band, bands, chunk, chunks;
};

bool goes_by_vectors(const Tensor& x, const Plan& plan, Kind kind) {
  const bool columns_serve = plan.by_columns && plan.kept.steps()[0] == 1 && kind < Kind::argmax;
  return has_vectors(x) && kind != Kind::prod && (plan.reduced.steps()[0] == 1 || columns_serve);
}

// One pass over the input. Results are in the order of plan.results.
template <class Wide>
class Pass {
 public:
  // `sum` and `squares` are of the distances from `centres`, if there are any. `variance` gives
  // both, and is only for an input that goes by vectors.
  Pass(Context& context, const Tensor& x, const Plan& plan, Kind kind,
       const Wide* centres = nullptr)
      : x_(x), plan_(plan), kind_(kind), centres_(centres) {
    const int64_t outputs = plan.kept.count();
    if (centres != nullptr && plan.parts > 1) {
      auto* repeated = context.scratch<Wide>(outputs);
      for (int64_t i = 0; i < outputs; ++i) repeated[i] = centres[i / plan.parts];
      centres_ = repeated;
    }
    values = context.scratch<Wide>(plan.chunks * outputs);
    if (kind == Kind::variance) squares = context.scratch<Wide>(plan.chunks * outputs);
    if (kind == Kind::argmax || kind == Kind::argmin) {
      indices = context.scratch<int64_t>(plan.chunks * outputs);
    }
    context.parallel_ranges(
        plan.bands * plan.chunks,
        std::min(plan.band, outputs) * std::min(plan.chunk, plan.reduced.count()),
        [&](int64_t begin, int64_t end, int) {
          for (; begin < end; ++begin) run_task(begin);
        });
    for (int64_t chunk = 1; chunk < plan.chunks; ++chunk) {
      const Wide* partial = values + chunk * outputs;
      if (adds()) {
        for (int64_t i = 0; i < outputs; ++i) values[i] = wrapping_add(values[i], partial[i]);
        for (int64_t i = 0; squares && i < outputs; ++i) squares[i] += squares[chunk * outputs + i];
        continue;
      }
      for (int64_t i = 0; i < outputs; ++i) {
        if (merge(i, partial[i]) && indices) indices[i] = indices[chunk * outputs + i];
      }
    }
    if (plan.parts > 1) join_parts();
  }

  Wide *values, *squares = nullptr;
  int64_t* indices = nullptr;

 private:
  bool adds() const {
    return kind_ == Kind::sum || kind_ == Kind::squares || kind_ == Kind::variance;
  }

  Wide start() const {
    using Limits = std::numeric_limits<Wide>;
    if (adds() || kind_ == Kind::prod) return kind_ == Kind::prod;
    if (x_.dtype == DType::boolean) return !seeks_largest(kind_);
    if (Limits::has_infinity)
      return seeks_largest(kind_) ? -Limits::infinity() : Limits::infinity();
    return seeks_largest(kind_) ? Limits::min() : Limits::max();
  }

  // For products and extremes. True if `value` is a new extreme.
  bool merge(int64_t slot, Wide value) {
    Wide& best = values[slot];
    if (kind_ == Kind::prod) {
      best = wrapping_mul(best, value);
      return false;
    }
    const bool wins = seeks_largest(kind_) ? !(value <= best) : !(value >= best);
    if (!wins || is_nan(best)) return false;
    best = value;
    return true;
  }

  void join_parts() {
    for (int64_t i = 0; i < plan_.results.count(); ++i) {
      const Wide* parts = values + i * plan_.parts;
      values[i] = parts[0];
      if (squares)
        squares[i] = std::reduce(squares + i * plan_.parts, squares + (i + 1) * plan_.parts);
      for (int64_t j = 1; j < plan_.parts; ++j) {
        if (adds()) {
          values[i] = wrapping_add(values[i], parts[j]);
        } else {
          merge(i, parts[j]);
        }
      }
    }
  }

  // Neighbouring outputs and a stretch of the elements that each of them reduces.
  struct Lines {
    int64_t offset, width, length;
    int64_t output, slot, position;
  };

  void run_task(int64_t task) {
    const int64_t outputs = plan_.kept.count(), chunk = task / plan_.bands;
    const int64_t first = task % plan_.bands * plan_.band;
    const int64_t last = std::min(outputs, first + plan_.band);
    const int64_t begin = chunk * plan_.chunk;
    const int64_t end = std::min(plan_.reduced.count(), begin + plan_.chunk);
    std::fill_n(values + chunk * outputs + first, last - first, start());
    if (squares) std::fill_n(squares + chunk * outputs + first, last - first, 0);
    if (indices) std::fill_n(indices + chunk * outputs + first, last - first, begin);

    const int64_t step = plan_.reduced.steps()[0];
    const bool by_vectors = goes_by_vectors(x_, plan_, kind_);
    const bool by_search =
        x_.dtype == DType::boolean && step == 1 && (kind_ == Kind::max || kind_ == Kind::min);
    const int64_t stretch = (by_vectors || by_search) && step == 1 ? kLongestLine : kTile;
    plan_.kept.runs(first, last, [&](Walk::Offsets kept, int64_t output, int64_t width) {
      plan_.reduced.runs(begin, end, [&](Walk::Offsets reduced, int64_t position, int64_t length) {
        for (int64_t i = 0; i < length; i += stretch) {
          const Lines lines{kept[0] + reduced[0] + i * step, width,
                            std::min(stretch, length - i),   output,
                            chunk * outputs + output,        position + i};
          by_vectors ? fold_vectors(lines) : by_search ? search_flags(lines) : fold_elements(lines);
        }
      });
    });
  }

  void fold_vectors(const Lines& lines) {
    const Patch patch = patch_of(x_, lines.offset, lines.width, plan_.kept.steps()[0], lines.length,
                                 plan_.reduced.steps()[0]);
    alignas(64) float centres[kMostLines], results[kMostLines];
    if (centres_) std::copy_n(centres_ + lines.output, lines.width, centres);
    fold_patch(fold_of(kind_), patch, centres_ ? centres : nullptr, results);
    if (adds()) {
      for (int64_t i = 0; i < lines.width; ++i) values[lines.slot + i] += results[i];
      if (squares) add_squares(lines, patch, centres, results);
      return;
    }
    for (int64_t i = 0; i < lines.width; ++i) {
      if (!merge(lines.slot + i, results[i]) || !indices) continue;
      const float* line = x_.as<float>() + lines.offset + i * patch.line_stride;
      const auto is_result = [&](float v) { return v == results[i] || is_nan(v); };
      indices[lines.slot + i] =
          lines.position + (std::find_if(line, line + lines.length, is_result) - line);
    }
  }

  // Reads the patch again, from the cache. Squares about its own means lose nothing in float32, and
  // are moved to the centres in float64.
  void add_squares(const Lines& lines, const Patch& patch, const float* centres,
                   const float* sums) {
    alignas(64) float means[kMostLines], spreads[kMostLines];
    const auto count = static_cast<double>(lines.length);
    for (int64_t i = 0; i < lines.width; ++i) means[i] = centres[i] + sums[i] / count;
    fold_patch(Fold::squares, patch, means, spreads);
    for (int64_t i = 0; i < lines.width; ++i) {
      const double shift = double{means[i]} - centres[i];
      squares[lines.slot + i] += spreads[i] + shift * (2.0 * sums[i] - count * shift);
    }
  }

  // `any` looks for a 1 and `all` for a 0.
  void search_flags(const Lines& lines) {
    const bool wanted = seeks_largest(kind_);
    for (int64_t line = 0; line < lines.width; ++line) {
      const char* flags = x_.as<char>() + lines.offset + line * plan_.kept.steps()[0];
      // Any byte but 0 is true.
      const bool found = wanted
                             ? *flags != 0 || std::memcmp(flags, flags + 1, lines.length - 1) != 0
                             : std::memchr(flags, 0, lines.length) != nullptr;
      if (found) values[lines.slot + line] = wanted;
    }
  }

  void fold_elements(const Lines& lines) {
    for (int64_t line = 0; line < lines.width; ++line) {
      Wide tile[kTile];
      widen(x_, lines.offset + line * plan_.kept.steps()[0], plan_.reduced.steps()[0], lines.length,
            tile);
      const int64_t slot = lines.slot + line;
      if (!adds()) {
        for (int64_t i = 0; i < lines.length; ++i) {
          if (merge(slot, tile[i]) && indices) indices[slot] = lines.position + i;
        }
        continue;
      }
      const Wide centre = centres_ ? centres_[lines.output + line] : 0;
      Wide total = 0;
      for (int64_t i = 0; i < lines.length; ++i) {
        const Wide term = tile[i] - centre;
        total = wrapping_add(total, kind_ == Kind::squares ? wrapping_mul(term, term) : term);
      }
      values[slot] = wrapping_add(values[slot], total);
    }
  }

  const Tensor& x_;
  const Plan& plan_;
  Kind kind_;
  const Wide* centres_;
};

template <class Wide>
void store(const Plan& plan, const Wide* values, const Tensor& to) {
  plan.results.runs(0, plan.results.count(), [&](Walk::Offsets at, int64_t output, int64_t width) {
    narrow(values + output, width, to, at[1], plan.results.steps()[1]);
  });
}

// Where one call of the SIMD code covers all that an output needs, it writes the output itself.
bool reduce_directly(Context& context, Kind kind, const Tensor& x, const Plan& plan,
                     const Tensor& y) {
  const int64_t count = plan.reduced.count(), step = plan.reduced.steps()[0];
  const int64_t line_stride = plan.kept.steps()[0];
  const bool fits = step == 1 ? count <= kLongestLine : line_stride == 1 && count <= kTile;
  if (!has_vectors(x) || !fits || count != plan.reduced.run_length() || plan.kept.steps()[1] != 1 ||
      plan.parts > 1 || kind == Kind::prod || kind == Kind::variance || kind > Kind::min) {
    return false;
  }
  // Columns are dealt out in whole cache lines.
  const int64_t unit = step == 1 ? 1 : 256, outputs = plan.kept.count();
  context.parallel_ranges(
      (outputs + unit - 1) / unit, unit * count, [&](int64_t begin, int64_t end, int) {
        plan.kept.runs(begin * unit, std::min(end * unit, outputs),
                       [&](Walk::Offsets at, int64_t, int64_t width) {
                         for (int64_t first = 0; first < width; first += kMostLines) {
                           const Patch patch = patch_of(x, at[0] + first * line_stride,
                                                        std::min(kMostLines, width - first),
                                                        line_stride, count, step);
                           float* results = y.as<float>() + at[1] + first;
                           fold_patch(fold_of(kind), patch, nullptr, results);
                           if (kind != Kind::mean) continue;
                           for (float& total : std::span(results, patch.width))
                             total /= static_cast<float>(count);
                         }
                       });
      });
  return true;
}

class Reduce : public Kernel {
 public:
  explicit Reduce(const AttributeReader& attributes)
      : axes_(attributes.integers("axes").value_or(std::vector<int64_t>())),
        correction_(attributes.real("correction").value_or(0)),
        kind_(choice<Kind>(attributes, "kind", kKinds)) {
    require(!gives_indices() || axes_.size() == 1, "an index is along one axis, not ",
            axes_.size());
  }

  void run(Context& context) const override {
    const Tensor& x = context.input(0);
    std::vector<int> kept, reduced;
    Dims shape = x.shape;
    for (int d = 0; d < x.rank(); ++d) {
      const bool reduces = std::ranges::find(axes_, d) != axes_.end();
      (reduces ? reduced : kept).push_back(d);
      if (reduces) shape[d] = 1;
    }
    require(reduced.size() == axes_.size(), "the axes must be distinct and in [0, ", x.rank(), ")");
    const bool accumulates = kind_ == Kind::sum || kind_ == Kind::prod;
    const bool compares = kind_ >= Kind::max;
    const bool widens = x.dtype == DType::bfloat16 && kind_ == Kind::sum;
    require(is_half(x.dtype) ? widens : is_float(x.dtype) || accumulates || compares,
            kKinds[static_cast<int>(kind_)], " has no kernel for ", x.dtype);
    const DType result = widens                              ? DType::float32
                         : accumulates && !is_float(x.dtype) ? DType::int64
                                                             : x.dtype;
    const Tensor y = context.output(0, result, shape);
    Tensor extra;
    if (gives_indices()) extra = context.output(1, DType::int64, shape);
    if (kind_ == Kind::variance) extra = context.output(1, x.dtype, shape);
    if (y.numel() == 0) return;
    require(!compares || x.numel() > 0 || (x.dtype == DType::boolean && !gives_indices()),
            "an empty axis has no largest or smallest element; the shape is ", x.shape);

    const Plan plan(x, y, kept, reduced);
    if (reduce_directly(context, kind_, x, plan, y)) return;
    if (kind_ == Kind::mean) return store(plan, means(context, x, plan, nullptr), y);
    if (kind_ == Kind::variance) return variance(context, x, plan, y, extra);
    with_wide_type(x.dtype, [&]<class Wide>(Wide) {
      const Pass<Wide> pass(context, x, plan, kind_);
      store(plan, pass.values, y);
      if (pass.indices) store(plan, pass.indices, extra);
    });
  }

 private:
  bool gives_indices() const { return kind_ == Kind::argmax || kind_ == Kind::argmin; }

  static double* means(Context& context, const Tensor& x, const Plan& plan, const double* centres) {
    double* result = Pass<double>(context, x, plan, Kind::sum, centres).values;
    for (int64_t i = 0; i < plan.results.count(); ++i) {
      result[i] = result[i] / static_cast<double>(plan.terms()) + (centres ? centres[i] : 0);
    }
    return result;
  }

  void variance(Context& context, const Tensor& x, const Plan& plan, const Tensor& y,
                const Tensor& mean) const {
    const int64_t outputs = plan.results.count();
    const auto count = static_cast<double>(plan.terms());
    // Summing distances from the first element makes the variance of equal elements exactly 0.
    auto* firsts = context.scratch<double>(outputs);
    std::fill_n(firsts, outputs, 0.0);
    if (count > 0) {
      plan.results.runs(0, outputs, [&](Walk::Offsets at, int64_t output, int64_t width) {
        widen(x, at[0], plan.results.steps()[0], width, firsts + output);
      });
    }
    std::replace_if(firsts, firsts + outputs, [](double v) { return !std::isfinite(v); }, 0.0);
    double *centres = nullptr, *squares = nullptr;
    if (count > 0 && goes_by_vectors(x, plan, Kind::variance)) {
      const Pass<double> pass(context, x, plan, Kind::variance, firsts);
      centres = pass.values, squares = pass.squares;
      for (int64_t i = 0; i < outputs; ++i) {
        const double shift = centres[i] / count;
        squares[i] = std::max(squares[i] - shift * centres[i], 0.0);
        centres[i] = firsts[i] + shift;
      }
    } else {
      centres = means(context, x, plan, firsts);
      squares = Pass<double>(context, x, plan, Kind::squares, centres).values;
    }
    for (int64_t i = 0; i < outputs; ++i) squares[i] /= std::max(count - correction_, 0.0);
    store(plan, squares, y);
    store(plan, centres, mean);
  }

  std::vector<int64_t> axes_;
  float correction_;
  Kind kind_;
};

const Register<Reduce> kReduce("Reduce");

}  // namespace
}  // namespace ortbridge::kernels
