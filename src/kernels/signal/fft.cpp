// Fft (real, imaginary?, length?) -> real, imaginary?: the Fourier transform along the last axis of
// float32 or float64, not normalized in either direction.
//
// With both parts it gives all bins, in the direction that `inverse` says. From a real signal it
// gives the lower half of the bins. With `length` it takes that half back to a real signal.
#include <any>
#include <mutex>

#include "kernels/core/rows.h"
#include "kernels/signal/fft_plan.h"
#include "kernels/signal/lanes.h"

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

// Some neighbouring rows of a tensor, one in each lane. The last row fills the lanes past the end.
template <class T, int kCount>
class RowGroup {
 public:
  using Number = std::conditional_t<kCount == 1, T, Lanes<T>>;

  RowGroup(const Tensor& tensor, int64_t first, int64_t rows) : step_(tensor.strides[-1]) {
    const Walk starts = row_starts(tensor);
    for (int k = 0; k < kCount; ++k) {
      rows_[k] = tensor.as<T>() + starts.at(std::min(first + k, rows - 1))[0];
    }
  }

  Number load(int64_t i) const {
    if constexpr (kCount == 1) {
      return rows_[0][i * step_];
    } else {
      return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
        return Number::of(typename Number::Vector{rows_[kLane][i * step_]...});
      }(std::make_integer_sequence<int, kCount>());
    }
  }

  // The tensor is dense.
  void store(int64_t i, Number value) const {
    if constexpr (kCount == 1) {
      rows_[0][i] = value;
    } else {
#pragma GCC unroll 4
      for (int k = 0; k < kCount; ++k) rows_[k][i] = value.all[k];
    }
  }

 private:
  std::array<T*, kCount> rows_;
  int64_t step_;
};

template <class Group>
void transform(const Problem& p, int64_t first, FftPlan<typename Group::Number>& plan) {
  const int half = p.length / 2 + 1;
  const Group real(p.real, first, p.rows), real_out(p.real_out, first, p.rows);
  if (p.form == Form::from_real) {
    for (int i = 0; i < p.length; ++i) plan.signal[i] = real.load(i);
    plan.forward_from_real();
  } else {
    const Group imaginary(p.imaginary, first, p.rows);
    const int count = p.form == Form::to_real ? half : p.length;
    for (int i = 0; i < count; ++i) plan.values[i] = {real.load(i), imaginary.load(i)};
    p.form == Form::to_real ? plan.inverse_to_real() : plan.forward();
  }
  if (p.form == Form::to_real) {
    for (int i = 0; i < p.length; ++i) real_out.store(i, plan.signal[i]);
    return;
  }
  const Group imaginary_out(p.imaginary_out, first, p.rows);
  for (int i = 0; i < p.real_out.shape[-1]; ++i) {
    real_out.store(i, plan.bins[i].real());
    imaginary_out.store(i, plan.bins[i].imag());
  }
}

class Fft : public Kernel {
 public:
  explicit Fft(const AttributeReader& attributes)
      : inverse_(attributes.integer("inverse").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Problem p = problem(context);
    if (p.rows == 0) return;
    p.real.dtype == DType::float32 ? run_on<float>(context, p) : run_on<double>(context, p);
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

  template <class T>
  void run_on(Context& context, const Problem& p) const {
    p.rows == 1 ? in_groups<T, 1>(context, p) : in_groups<T, Lanes<T>::kCount>(context, p);
  }

  template <class T, int kCount>
  void in_groups(Context& context, const Problem& p) const {
    using Group = RowGroup<T, kCount>;
    using Plan = FftPlan<typename Group::Number>;
    const int64_t groups = (p.rows + kCount - 1) / kCount, cost = int64_t{16} * p.length;
    context.parallel_ranges(groups, cost, [&](int64_t begin, int64_t end, int) {
      std::shared_ptr<Plan> plan = take_plan<Plan>(p.length);
      for (; begin < end; ++begin) transform<Group>(p, begin * kCount, *plan);
      const std::scoped_lock lock(mutex_);
      idle_plans_.emplace_back(std::move(plan));
    });
  }

  // A plan of another length is dropped, so there are never more than have run at one time.
  template <class Plan>
  std::shared_ptr<Plan> take_plan(int length) const {
    std::any idle;
    if (const std::scoped_lock lock(mutex_); !idle_plans_.empty()) {
      idle = std::move(idle_plans_.back());
      idle_plans_.pop_back();
    }
    const auto* plan = std::any_cast<std::shared_ptr<Plan>>(&idle);
    return plan != nullptr && (*plan)->length() == length ? *plan : std::make_shared<Plan>(length);
  }

  bool inverse_;
  mutable std::mutex mutex_;
  mutable std::vector<std::any> idle_plans_;
};

const Register<Fft> kFft("Fft");

}  // namespace
}  // namespace ortbridge::kernels
