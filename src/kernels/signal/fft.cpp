// Fft (real, imaginary?, length?) -> real, imaginary?: the Fourier transform along the last axis of
// float32 or float64, not normalized in either direction.
//
// With both parts it gives all bins, in the direction that `inverse` says. From a real signal it
// gives the lower half of the bins. With `length` it takes that half back to a real signal.
#include <mutex>
#include <numeric>

#include "kernels/core/rectangle.h"
#include "kernels/core/rows.h"
#include "kernels/core/simd.h"
#include "kernels/signal/eigen_plan.h"

namespace ortbridge::kernels {
namespace {

// Eigen counts in 32 bits.
constexpr int64_t kLongest = int64_t{1} << 27;

enum class Form { complex, from_real, to_real };

// An inverse transform is a forward one with the two parts swapped before and after.
struct Problem {
  Form form;
  int length;
  int64_t rows;
  Tensor real, imaginary, real_out, imaginary_out;
};

// The most that the rows fill. Each lane has its own copy of the buffers and the twiddle factors,
// so long rows in wide vectors would leave the cache.
int lanes_for(const Problem& p) {
  constexpr int kLongestWide = 8192;
  const int width = static_cast<int>(size_of(p.real.dtype));
  const Simd target = p.length > kLongestWide ? Simd::baseline : simd_target();
  int bytes = target == Simd::avx512 ? 64 : target == Simd::avx2 ? 32 : 16;
  while (bytes > 16 && p.rows * width < bytes) bytes /= 2;
  return p.rows == 1 ? 1 : bytes / width;
}

std::unique_ptr<FftPlan> make_plan(const FftPlan::Key& key) {
  if (key.lanes == 1 && key.dtype == DType::float32) return std::make_unique<EigenPlan<float>>(key);
  if (key.lanes == 1) return std::make_unique<EigenPlan<double>>(key);
#ifdef __x86_64__
  if (key.lanes * size_of(key.dtype) == 64) return avx512_plan(key);
  if (key.lanes * size_of(key.dtype) == 32) return avx2_plan(key);
#endif
  return plan_with_lanes<16>(key);
}

// Where a tensor's rows start, in the order in which they go into lanes.
struct Operand {
  // Neighbouring lanes get the rows that lie closest in `guide`.
  Operand(const Tensor& tensor, const Tensor& guide) : tensor(tensor) {
    if (tensor.rank() == 0) return;
    std::vector<int> axes(guide.rank() - 1);
    std::iota(axes.begin(), axes.end(), 0);
    if (guide.strides[-1] != 1) {
      std::ranges::stable_sort(axes, std::greater(), [&](int d) { return guide.strides[d]; });
    }
    Dims shape, strides;
    for (const int d : axes) shape.push_back(tensor.shape[d]), strides.push_back(tensor.strides[d]);
    starts = Walk(shape, {strides});
  }

  const Tensor& tensor;
  Walk starts{{}, {}};
};

struct Operands {
  Operand real, imaginary, real_out, imaginary_out;
};

// Some rows, one in each lane of a plan. A lane past the end keeps what it had.
void transform(const Problem& p, const Operands& at, int64_t first, FftPlan& plan) {
  const int64_t lanes = plan.key.lanes, last = std::min(first + lanes, p.rows);
  const auto move = [&](const Operand& operand, int64_t count, Rectangle buffer, bool is_input) {
    const Tensor& tensor = operand.tensor;
    const int64_t across = operand.starts.steps()[0], along = tensor.strides[-1];
    operand.starts.runs(first, last, [&](Walk::Offsets start, int64_t row, int64_t rows) {
      const Rectangle mine = buffer.from(0, row - first);
      if (is_input) {
        copy_rectangle(count, rows, size_of(tensor.dtype), {tensor.data, along, across, start[0]},
                       mine);
      } else {
        copy_rectangle(rows, count, size_of(tensor.dtype),
                       {mine.data, 1, mine.row_stride, mine.offset},
                       {tensor.data, across, along, start[0]});
      }
    });
  };
  const Rectangle signal{plan.signal, lanes, 1, 0};
  if (p.form == Form::from_real) {
    move(at.real, p.length, signal, true);
    plan.forward_from_real();
  } else {
    const int count = p.form == Form::to_real ? p.length / 2 + 1 : p.length;
    move(at.real, count, {plan.values, 2 * lanes, 1, 0}, true);
    move(at.imaginary, count, {plan.values, 2 * lanes, 1, lanes}, true);
    p.form == Form::to_real ? plan.inverse_to_real() : plan.forward();
  }
  const int64_t count = p.real_out.shape[-1];
  if (p.form == Form::to_real) return move(at.real_out, count, signal, false);
  move(at.real_out, count, {plan.bins, 2 * lanes, 1, 0}, false);
  move(at.imaginary_out, count, {plan.bins, 2 * lanes, 1, lanes}, false);
}

class Fft : public Kernel {
 public:
  explicit Fft(const AttributeReader& attributes)
      : inverse_(attributes.integer("inverse").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Problem p = problem(context);
    if (p.rows == 0) return;
    const Operands operands{
        {p.real, p.real}, {p.imaginary, p.real}, {p.real_out, p.real}, {p.imaginary_out, p.real}};
    const FftPlan::Key key{p.real.dtype, lanes_for(p), p.length};
    const int64_t groups = (p.rows + key.lanes - 1) / key.lanes, cost = int64_t{16} * p.length;
    context.parallel_ranges(groups, cost, [&](int64_t begin, int64_t end, int) {
      std::unique_ptr<FftPlan> plan = take_plan(key);
      for (; begin < end; ++begin) transform(p, operands, begin * key.lanes, *plan);
      const std::scoped_lock lock(mutex_);
      idle_plans_.push_back(std::move(plan));
    });
  }

 private:
  Problem problem(Context& context) const {
    Problem p{.real = input_with_rows(context, 0)};
    const DType dtype = p.real.dtype;
    require(dtype == DType::float32 || dtype == DType::float64, "there is no kernel for ", dtype);
    p.form = context.has_input(2)   ? Form::to_real
             : context.has_input(1) ? Form::complex
                                    : Form::from_real;
    require(p.form == Form::complex || inverse_ == (p.form == Form::to_real),
            "a real signal is transformed forward, and comes from an inverse transform");
    int64_t length = p.real.shape[-1];
    if (p.form == Form::to_real) {
      const Tensor& given = context.input(2, DType::int64);
      require(given.numel() == 1, "the length must be one number, not of shape ", given.shape);
      length = *given.as<int64_t>();
      require(length / 2 < p.real.shape[-1], p.real.shape[-1], " bins are too few for a length of ",
              length);
    }
    require(length >= 1 && length <= kLongest, "the length must be from 1 to ", kLongest, ", not ",
            length);
    p.length = static_cast<int>(length);
    p.rows = all_but_last(p.real.shape).product();
    if (p.form != Form::from_real) p.imaginary = context.input(1, dtype).broadcast_to(p.real.shape);
    const Dims shape = with_last(p.real.shape, p.form == Form::from_real ? length / 2 + 1 : length);
    p.real_out = context.output(0, dtype, shape);
    if (p.form != Form::to_real) p.imaginary_out = context.output(1, dtype, shape);
    if (p.form == Form::complex && inverse_) {
      std::swap(p.real, p.imaginary);
      std::swap(p.real_out, p.imaginary_out);
    }
    return p;
  }

  // A plan of another kind is dropped, so there are never more than have run at one time.
  std::unique_ptr<FftPlan> take_plan(const FftPlan::Key& key) const {
    std::unique_ptr<FftPlan> idle;
    if (const std::scoped_lock lock(mutex_); !idle_plans_.empty()) {
      idle = std::move(idle_plans_.back());
      idle_plans_.pop_back();
    }
    return idle && idle->key == key ? std::move(idle) : make_plan(key);
  }

  bool inverse_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<FftPlan>> idle_plans_;
};

const Register<Fft> kFft("Fft");

}  // namespace
}  // namespace ortbridge::kernels
