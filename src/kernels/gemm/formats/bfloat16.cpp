// bfloat16, in panels of the pairs of pairs.h. If the left operand is bfloat16 too, and the
// processor multiplies pairs, it does so. Otherwise the arithmetic is float32.
#include "kernels/core/simd.h"
#include "kernels/gemm/formats/format.h"
#include "kernels/gemm/pairs.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/formats/bfloat16.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/formats/readers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace readers;

struct Bfloat16 {
  using Stored = uint16_t;
  static HWY_INLINE Vector widen(hn::Vec<lanes::Halves> stored) { return lanes::widen(stored); }
  static HWY_INLINE Vector load_row(const Stored* four_rows, int k, int64_t lane) {
    const lanes::Words d;
    const auto pairs = hn::BitCast(
        d, hn::LoadU(hn::Repartition<Stored, Tag>(), four_rows + 2 * (k / 2 * kPanelWidth + lane)));
    return hn::BitCast(
        Tag(), k % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(d, 0xFFFF0000)));
  }
};

constexpr Readers kReaders = kNarrow<Bfloat16>;

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

// It would otherwise be copied twice.
bool is_paired_as_packed(const Matmul& p) {
  return !p.packed && p.b.strides[-1] == 1 && p.b.strides[-2] > 1 && p.b.shape[-1] > 8;
}

void pack_pairs(const Rectangle& b, int64_t rows, int64_t columns, float* target) {
  pack_paired_rows({static_cast<const uint16_t*>(b.data) + b.offset, b.row_stride}, rows, columns,
                   target);
}

struct Bfloat16Format : WeightFormat {
  using WeightFormat::WeightFormat;

  bool takes(DType left) const override {
    return left == DType::float32 || left == DType::bfloat16;
  }

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    copy_to_panels(context, paired(context, weight, -2), panels.data);
  }

  void multiply(Context& context, Matmul& p, std::span<char>& workspace) const override {
    if (p.a.dtype == DType::bfloat16 && multiplies_pairs()) {
      p.pairs = true;
      p.a = paired(context, p.a, -1);
      if (is_paired_as_packed(p)) return run_matmul(context, p, {pack_pairs}, workspace);
      p.b = paired(context, p.b, p.packed ? -1 : -2);
      return weight_format(DType::float32).multiply(context, p, workspace);
    }
    if (p.a.dtype == DType::bfloat16) p.a = widened(context, p.a);
    run_matmul(context, p, ORTBRIDGE_DISPATCH(kReaders), workspace);
  }
};

const RegisterFormat<Bfloat16Format> kBfloat16("bfloat16");

}  // namespace

}  // namespace ortbridge::kernels
#endif
