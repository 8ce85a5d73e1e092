// ScatterSlices (x, values, indices...) -> y and ScatterElements (x, values, index) -> y.
//
// y is x with `values`, broadcast to the selection, written to it. `reduction` is none, add, mul,
// max or min. Values that meet are applied in order, so the last one wins and sums are repeatable.
// The index `skip`, if given, selects nothing. The InPlace forms write x itself, and only after
// every index has been checked.
#include <atomic>
#include <bit>
#include <cstring>

#include "kernels/core/choice.h"
#include "kernels/core/strided_copy.h"
#include "kernels/core/walk.h"
#include "kernels/core/wide.h"
#include "kernels/index/addressing.h"

namespace ortbridge::kernels {
namespace {

enum class Reduction { none, add, mul, max, min };
constexpr std::string_view kReductions[] = {"none", "add", "mul", "max", "min"};

// One run of a Walk over the target, the offsets and the values.
using ApplyRun = void (*)(void* target, const int64_t* offsets, int64_t unit, const void* values,
                          Walk::Offsets steps, int64_t length);

template <Reduction kReduction, class T>
T combine(T old, T value) {
  if constexpr (kReduction == Reduction::add) return wrapping_add(old, value);
  if constexpr (kReduction == Reduction::mul) return wrapping_mul(old, value);
  if constexpr (kReduction == Reduction::max) return (old < value) | is_nan(value) ? value : old;
  if constexpr (kReduction == Reduction::min) return (value < old) | is_nan(value) ? value : old;
  return value;
}

// Groups of fixed size are what the compiler vectorizes at -O2.
template <Reduction kReduction, int kStep, class T>
[[gnu::noinline]] void combine_row(T* __restrict target, const T* __restrict values,
                                   int64_t length) {
  constexpr int64_t kGroup = 16;
  for (; length >= kGroup; length -= kGroup, target += kGroup, values += kGroup * kStep) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kGroup; ++i)
      target[i] = combine<kReduction>(target[i], values[i * kStep]);
  }
  for (int64_t i = 0; i < length; ++i)
    target[i] = combine<kReduction>(target[i], values[i * kStep]);
}

template <Reduction kReduction, class T>
void apply_run(void* target, const int64_t* offsets, int64_t unit, const void* values,
               Walk::Offsets steps, int64_t length) {
  T* to = static_cast<T*>(target);
  const T* from = static_cast<const T*>(values);
  if (steps[0] == 1 && steps[1] == 0 && *offsets != Selection::kSkipped) {
    T* row = to + *offsets * unit;
    if (steps[2] == 0) {
      const T value = *from;
      return combine_row<kReduction, 0>(row, &value, length);
    }
    if (steps[2] == 1 && kReduction != Reduction::none)
      return combine_row<kReduction, 1>(row, from, length);
    if (steps[2] == 1) return void(std::memmove(row, from, length * sizeof(T)));
  }
  if (steps == Walk::Offsets{0, 1, 1} && unit == 1) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) {
      if (offsets[i] != Selection::kSkipped)
        to[offsets[i]] = combine<kReduction>(to[offsets[i]], from[i]);
    }
    return;
  }
  for (int64_t i = 0; i < length; ++i) {
    const int64_t offset = offsets[i * steps[1]];
    if (offset == Selection::kSkipped) continue;
    T& element = to[i * steps[0] + offset * unit];
    element = combine<kReduction>(element, from[i * steps[2]]);
  }
}

template <class T>
ApplyRun reducing(Reduction reduction) {
  return reduction == Reduction::add   ? apply_run<Reduction::add, T>
         : reduction == Reduction::mul ? apply_run<Reduction::mul, T>
         : reduction == Reduction::max ? apply_run<Reduction::max, T>
                                       : apply_run<Reduction::min, T>;
}

ApplyRun choose(Reduction reduction, DType dtype) {
  if (reduction == Reduction::none) {
    ApplyRun chosen = nullptr;
    with_bits_of(dtype, [&]<class T>(T) { chosen = apply_run<Reduction::none, T>; });
    return chosen;
  }
  switch (dtype) {
    case DType::float32:
      return reducing<float>(reduction);
    case DType::float64:
      return reducing<double>(reduction);
    case DType::int64:
      return reducing<int64_t>(reduction);
    case DType::int32:
      return reducing<int32_t>(reduction);
    case DType::int16:
      return reducing<int16_t>(reduction);
    case DType::int8:
      return reducing<int8_t>(reduction);
    case DType::uint8:
      return reducing<uint8_t>(reduction);
    case DType::boolean:
      // Any byte but 0 is true, and a sum or a product of two may wrap to 0.
      return reducing<uint8_t>(reduction == Reduction::add || reduction == Reduction::max
                                   ? Reduction::max
                                   : Reduction::min);
    default:
      fail("there is no kernel that reduces ", dtype);
  }
}

// False if a run is not safe.
bool scatter(Context& context, ApplyRun apply, const Tensor& values, const Selection& selection,
             const Tensor& target) {
  if (values.numel() == 0) return true;
  // Threads share out a dimension that no index moves along, so no two write the same element.
  constexpr int64_t kGrain = 16384, kShortestRun = 64;
  int split = 0;
  int64_t parts = 1;
  for (int d = 0; d < values.rank(); ++d) {
    const int64_t most = values.shape[d] / (d + 1 == values.rank() ? kShortestRun : 1);
    const int64_t here = std::min({most, values.numel() / kGrain, int64_t{context.workers()}});
    if (selection.strides[d] != 0 && here > parts) {
      split = d;
      parts = here;
    }
  }
  const auto width = static_cast<int64_t>(size_of(target.dtype));
  const Walk whole(values.shape, {selection.strides, selection.offset_strides, values.strides});
  if (parts == 1 && whole.steps()[1] == 0 && whole.run_length() >= kShortestRun / 4) {
    // Rows too short to cut, as in a graph network. Each thread has its own pages of the target.
    const int64_t owners = std::bit_floor<uint64_t>(
        std::clamp<int64_t>(values.numel() / kGrain, 1, context.workers()));
    context.parallel_for(owners, [&](int64_t owner, int) {
      whole.runs(0, whole.count(), [&](Walk::Offsets at, int64_t, int64_t length) {
        const int64_t* offset = selection.offsets + at[1];
        if ((*offset * selection.unit * width >> 12 & (owners - 1)) != owner) return;
        apply(target.as<char>() + at[0] * width, offset, selection.unit,
              values.as<char>() + at[2] * width, whole.steps(), length);
      });
    });
    return true;
  }
  std::atomic<bool> is_safe = true;
  context.parallel_for(parts, [&](int64_t part, int) {
    Dims shape = values.shape;
    Walk::Offsets base{};
    if (parts > 1) {
      const int64_t begin = shape[split] * part / parts;
      shape[split] = shape[split] * (part + 1) / parts - begin;
      base = {begin * selection.strides[split], begin * selection.offset_strides[split],
              begin * values.strides[split]};
    }
    const Walk walk(shape, {selection.strides, selection.offset_strides, values.strides});
    walk.runs(0, walk.count(), [&](Walk::Offsets at, int64_t, int64_t length) {
      const int64_t* offsets = selection.offsets + base[1] + at[1];
      if (!is_safe || !selection.is_safe(offsets, length)) return is_safe.store(false);
      apply(target.as<char>() + (base[0] + at[0]) * width, offsets, selection.unit,
            values.as<char>() + (base[2] + at[2]) * width, walk.steps(), length);
    });
  });
  return is_safe;
}

class Scatter : public Kernel {
 public:
  Scatter(Indexing indexing, bool in_place, const AttributeReader& attributes)
      : addressing_(indexing, attributes, in_place),
        in_place_(in_place),
        skip_(attributes.integer("skip")),
        reduction_(choice<Reduction>(attributes, "reduction", kReductions, "none")) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0);
    const Tensor y = context.output(0, x.dtype, x.shape);
    const Tensor& target = in_place_ ? x : y;
    const ApplyRun apply = choose(reduction_, x.dtype);
    addressing_.with_selection(context, target, 2, skip_, [&](const Selection& selection) {
      const Tensor values = context.input(1, x.dtype).broadcast_to(selection.shape);
      if (!in_place_) copy(context, x, y);
      return scatter(context, apply, values, selection, target);
    });
  }

 private:
  Addressing addressing_;
  bool in_place_;
  std::optional<int64_t> skip_;
  Reduction reduction_;
};

template <Indexing kIndexing, bool kInPlace>
struct ScatterAs : Scatter {
  explicit ScatterAs(const AttributeReader& attributes)
      : Scatter(kIndexing, kInPlace, attributes) {}
};

const Register<ScatterAs<Indexing::slices, false>> kSlices("ScatterSlices");
const Register<ScatterAs<Indexing::elements, false>> kElements("ScatterElements");
const Register<ScatterAs<Indexing::slices, true>> kSlicesInPlace("ScatterSlicesInPlace");
const Register<ScatterAs<Indexing::elements, true>> kElementsInPlace("ScatterElementsInPlace");

}  // namespace
}  // namespace ortbridge::kernels
