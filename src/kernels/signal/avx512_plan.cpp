#ifdef __x86_64__
#define ORTBRIDGE_FFT_TARGET "avx2,fma,avx512f"
#include "kernels/signal/eigen_plan.h"

namespace ortbridge::kernels {

std::unique_ptr<FftPlan> avx512_plan(const FftPlan::Key& key) { return plan_with_lanes<64>(key); }

}  // namespace ortbridge::kernels
#endif
