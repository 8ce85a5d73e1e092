#include "kernels/recurrent/cells.h"

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/recurrent/cells.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

template <class At>
HWY_INLINE Vector gate_sum(At at, const CellStep& s, int gate) {
  return hn::Add(at.load(s.input + gate * s.units), at.load(s.hidden + gate * s.hidden_stride));
}

// Both take the function's result.
HWY_INLINE Vector through_sigmoid(Vector gradient, Vector y) {
  return hn::Mul(gradient, hn::Mul(y, hn::Sub(splat(1), y)));
}
HWY_INLINE Vector through_tanh(Vector gradient, Vector y) {
  return hn::Mul(gradient, hn::NegMulAdd(y, y, splat(1)));
}

void step_lstm(const CellStep s) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector i = math::sigmoid(Tag(), gate_sum(at, s, 0));
        const Vector f = math::sigmoid(Tag(), gate_sum(at, s, 1));
        const Vector g = math::tanh(Tag(), gate_sum(at, s, 2));
        const Vector o = math::sigmoid(Tag(), gate_sum(at, s, 3));
        const Vector c = hn::MulAdd(f, at.load(s.c), hn::Mul(i, g));
        const Vector h = hn::Mul(o, math::tanh(Tag(), c));
        at.store(c, s.c);
        at.store(h, s.h);
        at.store(h, s.y);
        if (s.saved == nullptr) return;
        at.store(i, s.saved);
        at.store(f, s.saved + s.units);
        at.store(g, s.saved + 2 * s.units);
        at.store(o, s.saved + 3 * s.units);
        at.store(c, s.saved + 4 * s.units);
      });
}

void differentiate_lstm(const CellGradient s) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector i = at.load(s.saved), f = at.load(s.saved + s.units);
        const Vector g = at.load(s.saved + 2 * s.units), o = at.load(s.saved + 3 * s.units);
        const Vector squashed = math::tanh(Tag(), at.load(s.saved + 4 * s.units));
        const Vector dh = hn::Add(at.load(s.dy), at.load(s.dh));
        const Vector dc = hn::Add(at.load(s.dc), through_tanh(hn::Mul(dh, o), squashed));
        at.store(through_sigmoid(hn::Mul(dc, g), i), s.dinput);
        at.store(through_sigmoid(hn::Mul(dc, at.load(s.previous_c)), f), s.dinput + s.units);
        at.store(through_tanh(hn::Mul(dc, i), g), s.dinput + 2 * s.units);
        at.store(through_sigmoid(hn::Mul(dh, squashed), o), s.dinput + 3 * s.units);
        at.store(hn::Mul(dc, f), s.dc);
        at.store(splat(0), s.dh);
      });
}

void step_gru(const CellStep s) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector r = math::sigmoid(Tag(), gate_sum(at, s, 0));
        const Vector z = math::sigmoid(Tag(), gate_sum(at, s, 1));
        const Vector share = at.load(s.hidden + 2 * s.hidden_stride);
        const Vector n = math::tanh(Tag(), hn::MulAdd(r, share, at.load(s.input + 2 * s.units)));
        const Vector h = hn::MulAdd(hn::Sub(at.load(s.h), n), z, n);
        at.store(h, s.h);
        at.store(h, s.y);
        if (s.saved == nullptr) return;
        at.store(r, s.saved);
        at.store(z, s.saved + s.units);
        at.store(n, s.saved + 2 * s.units);
        at.store(share, s.saved + 3 * s.units);
      });
}

void differentiate_gru(const CellGradient s) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector r = at.load(s.saved), z = at.load(s.saved + s.units);
        const Vector n = at.load(s.saved + 2 * s.units), share = at.load(s.saved + 3 * s.units);
        const Vector dh = hn::Add(at.load(s.dy), at.load(s.dh));
        const Vector dn = through_tanh(hn::NegMulAdd(dh, z, dh), n);
        const Vector dr = through_sigmoid(hn::Mul(dn, share), r);
        const Vector dz = through_sigmoid(hn::Mul(dh, hn::Sub(at.load(s.previous_h), n)), z);
        at.store(dr, s.dinput);
        at.store(dz, s.dinput + s.units);
        at.store(dn, s.dinput + 2 * s.units);
        at.store(dr, s.dhidden);
        at.store(dz, s.dhidden + s.units);
        at.store(hn::Mul(dn, r), s.dhidden + 2 * s.units);
        at.store(hn::Mul(dh, z), s.dh);
      });
}

void step_plain(const CellStep s, bool rectifies) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector sum = gate_sum(at, s, 0);
        const Vector h =
            rectifies ? hn::IfThenZeroElse(hn::Lt(sum, splat(0)), sum) : math::tanh(Tag(), sum);
        at.store(h, s.h);
        at.store(h, s.y);
      });
}

void differentiate_plain(const CellGradient s, bool rectifies) {
  each(
      s.count, ORTBRIDGE_LANES(at) {
        const Vector y = at.load(s.y), dh = hn::Add(at.load(s.dy), at.load(s.dh));
        at.store(rectifies ? hn::IfThenZeroElse(hn::Le(y, splat(0)), dh) : through_tanh(dh, y),
                 s.dinput);
        at.store(splat(0), s.dh);
      });
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void step_cell(Cell::Kind kind, const CellStep& step) {
  if (kind == Cell::lstm) {
    ORTBRIDGE_DISPATCH(step_lstm)(step);
  } else if (kind == Cell::gru) {
    ORTBRIDGE_DISPATCH(step_gru)(step);
  } else {
    ORTBRIDGE_DISPATCH(step_plain)(step, kind == Cell::relu);
  }
}

void differentiate_cell(Cell::Kind kind, const CellGradient& step) {
  if (kind == Cell::lstm) {
    ORTBRIDGE_DISPATCH(differentiate_lstm)(step);
  } else if (kind == Cell::gru) {
    ORTBRIDGE_DISPATCH(differentiate_gru)(step);
  } else {
    ORTBRIDGE_DISPATCH(differentiate_plain)(step, kind == Cell::relu);
  }
}

}  // namespace ortbridge::kernels
#endif
