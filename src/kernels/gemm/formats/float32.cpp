// float32, in the panels of tile.h.
#include "kernels/core/simd.h"
#include "kernels/gemm/few_rows.h"
#include "kernels/gemm/formats/format.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/formats/float32.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/formats/readers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace readers;

struct Float32 {
  using Stored = float;
  static HWY_INLINE Vector widen(Vector stored) { return stored; }
};

void copy_panels(const Rectangle& b, int64_t depth, int64_t columns, float* target) {
  pack_panels(typed<Float32>(b), depth, columns, target);
}

constexpr Readers kReaders{copy_panels, dots<Float32>, rows<Float32>};

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

const Readers* readers() { return &ORTBRIDGE_DISPATCH(kReaders); }

const RegisterFormat<PanelFormat<readers>> kFloat32("float32");

}  // namespace

void multiply_by_dots(const TileMatmul& product, const Matrix& b) {
  readers()->dots(product, rectangle_at(b.data, b.row_stride, b.column_stride));
}

void multiply_by_rows(const TileMatmul& product, const Matrix& b) {
  readers()->rows(product, rectangle_at(b.data, b.row_stride, b.column_stride));
}

}  // namespace ortbridge::kernels
#endif
