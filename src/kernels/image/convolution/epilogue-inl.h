#if defined(ORTBRIDGE_CONV_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_CONV_EPILOGUE_INL_H
#undef ORTBRIDGE_CONV_EPILOGUE_INL_H
#else
#define ORTBRIDGE_CONV_EPILOGUE_INL_H
#endif

#include "kernels/image/convolution/problem.h"
#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::lanes {

// All of the epilogue after the bias, for `count` outputs from offset `at`. NaN passes through.
HWY_INLINE Vector finish(const ConvEpilogue& epilogue, Vector value, int64_t at, int64_t count) {
  if (epilogue.residual) value = hn::Add(value, load(epilogue.residual + at, count));
  value = clamp(value, epilogue.low, epilogue.high);
  if (!epilogue.gate) return value;
  const Vector gate = load(epilogue.gate + at, count);
  return hn::IfThenZeroElse(
      hn::Or(hn::Le(gate, splat(epilogue.gate_low)), hn::Ge(gate, splat(epilogue.gate_high))),
      value);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::lanes
HWY_AFTER_NAMESPACE();

#endif
