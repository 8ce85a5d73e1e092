#include "kernels/elementwise/chain.h"

#include <algorithm>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise/chain.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using pointwise::Chain;
using Code = Chain::Code;
using Place = decltype(Chain::Link::place);
using Tag = hn::CappedTag<float, 16>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int kBlock = 8;

// Processors predict addresses for each instruction, and one that read two tensors by turns halved
// the rate from memory. So links have a copy of their code for each of several streams.
enum Route { kSaved, kCached, kFirstStream, kRoutes = kFirstStream + 3 };
constexpr int action(Code code, int route = kCached) {
  return kRoutes * static_cast<int>(code) + route;
}

constexpr int kFetch = action(Code::gelu_tanh_slope, kRoutes);

// A link with the addresses of one call. All distances are in bytes.
struct Bound {
  int action;
  char* base;
  // To the next block.
  int64_t down;
  int64_t across;
  // For each bit of a vector's number within a block.
  int64_t bits[3];
};

// The vectors of one operand in one block.
struct Vectors {
  HWY_INLINE Vectors(const Bound& link, int64_t i, int64_t j)
      : base(link.base + i * link.down + j * link.across),
        bits{link.bits[0], link.bits[1], link.bits[2]} {}

  template <class T = float>
  HWY_INLINE T* at(int k) const {
    return reinterpret_cast<T*>(base + k / 4 * bits[2] + k / 2 % 2 * bits[1] + k % 2 * bits[0]);
  }
  HWY_INLINE auto operator[](int k) const { return hn::LoadU(Tag(), at(k)); }

  char* base;
  int64_t bits[3];
};

#define ORTBRIDGE_EACH(...) _Pragma("GCC unroll 8") for (int k = 0; k < kBlock; ++k) __VA_ARGS__
// The empty instruction keeps the compiler from merging the copies.
#define ORTBRIDGE_CASE(name, route, ...) \
  case action(Code::name, route): {      \
    __VA_ARGS__;                         \
    asm volatile("" : : "i"(route));     \
    break;                               \
  }
#define ORTBRIDGE_IN_MEMORY(name, ...)                \
  ORTBRIDGE_CASE(name, kCached, __VA_ARGS__)          \
  ORTBRIDGE_CASE(name, kFirstStream, __VA_ARGS__)     \
  ORTBRIDGE_CASE(name, kFirstStream + 1, __VA_ARGS__) \
  ORTBRIDGE_CASE(name, kFirstStream + 2, __VA_ARGS__)
#define ORTBRIDGE_LINK(name, result) ORTBRIDGE_CASE(name, kCached, ORTBRIDGE_EACH(x[k] = (result)))
#define ORTBRIDGE_LOAD(name, result) ORTBRIDGE_IN_MEMORY(name, ORTBRIDGE_EACH(x[k] = (result)))
#define ORTBRIDGE_READ(name, result, ...)                                              \
  ORTBRIDGE_CASE(name, kSaved, const auto& y = saved; ORTBRIDGE_EACH(x[k] = (result)); \
                 __VA_ARGS__)                                                          \
  ORTBRIDGE_IN_MEMORY(name, ORTBRIDGE_EACH(x[k] = (result)); __VA_ARGS__)

// The first `once_a_row` links give the same all along a row.
void run_blocks(std::span<const Bound> links, int64_t once_a_row, int64_t down, int64_t across) {
  const Tag d;
  const hn::Rebind<hwy::bfloat16_t, Tag> halves;
  const hn::Rebind<hwy::float16_t, Tag> float16s;
  const hn::Rebind<uint8_t, Tag> bytes;
  const hn::RebindToSigned<Tag> di;
  hn::Vec<Tag> x[kBlock];
  hn::Vec<Tag> saved[kBlock];
  ORTBRIDGE_EACH(x[k] = saved[k] = hn::Zero(d));
  for (int64_t i = 0; i < down; ++i) {
    for (int64_t j = 0; j < across; ++j) {
      for (auto link = links.begin() + (j == 0 ? 0 : once_a_row); link != links.end(); ++link) {
        const Vectors y(*link, i, j);
        switch (link->action) {
          ORTBRIDGE_READ(load, y[k]);
          ORTBRIDGE_LOAD(load_bfloat16,
                         hn::PromoteTo(d, hn::LoadU(halves, y.at<hwy::bfloat16_t>(k))));
          ORTBRIDGE_LOAD(
              load_bool,
              hn::BitCast(d, hn::VecFromMask(
                                 di, hn::Gt(hn::PromoteTo(di, hn::LoadU(bytes, y.at<uint8_t>(k))),
                                            hn::Zero(di)))));
          ORTBRIDGE_LOAD(load_repeated, hn::Set(d, *y.at(k)));
          ORTBRIDGE_LINK(round_to_bfloat16, lanes::round_to_bfloat16(x[k]));
          ORTBRIDGE_READ(add, hn::Add(x[k], y[k]));
          ORTBRIDGE_READ(sub, hn::Sub(x[k], y[k]));
          ORTBRIDGE_READ(sub_from, hn::Sub(y[k], x[k]));
          ORTBRIDGE_READ(mul, hn::Mul(x[k], y[k]));
          ORTBRIDGE_READ(div, hn::Div(x[k], y[k]));
          ORTBRIDGE_READ(max,
                         hn::IfThenElse(hn::Or(hn::Gt(x[k], y[k]), hn::IsNaN(x[k])), x[k], y[k]));
          ORTBRIDGE_READ(min,
                         hn::IfThenElse(hn::Or(hn::Lt(x[k], y[k]), hn::IsNaN(x[k])), x[k], y[k]));
          ORTBRIDGE_LINK(neg, hn::Neg(x[k]));
          ORTBRIDGE_READ(lt, hn::VecFromMask(d, hn::Lt(x[k], y[k])));
          ORTBRIDGE_READ(le, hn::VecFromMask(d, hn::Le(x[k], y[k])));
          ORTBRIDGE_READ(bit_and, hn::And(x[k], y[k]));
          ORTBRIDGE_READ(bit_or, hn::Or(x[k], y[k]));
          ORTBRIDGE_LINK(sigmoid, math::sigmoid(d, x[k]));
          ORTBRIDGE_LINK(gelu, math::gelu(d, x[k]));
          ORTBRIDGE_LINK(gelu_slope, math::gelu_slope(d, x[k]));
          ORTBRIDGE_LINK(gelu_tanh, math::gelu_tanh(d, x[k]));
          ORTBRIDGE_LINK(gelu_tanh_slope, math::gelu_tanh_slope(d, x[k]));
          ORTBRIDGE_READ(where, hn::IfVecThenElse(x[k], y[k], Vectors(link[1], i, j)[k]), ++link);
          ORTBRIDGE_READ(where_chosen, hn::IfVecThenElse(y[k], x[k], Vectors(link[1], i, j)[k]),
                         ++link);
          ORTBRIDGE_READ(where_refused, hn::IfVecThenElse(y[k], Vectors(link[1], i, j)[k], x[k]),
                         ++link);
          ORTBRIDGE_CASE(store, kSaved, ORTBRIDGE_EACH(saved[k] = x[k]));
          ORTBRIDGE_IN_MEMORY(store, ORTBRIDGE_EACH(hn::StoreU(x[k], d, y.at(k))));
          ORTBRIDGE_IN_MEMORY(store_bfloat16,
                              ORTBRIDGE_EACH(hn::StoreU(hn::DemoteTo(halves, x[k]), halves,
                                                        y.at<hwy::bfloat16_t>(k))));
          ORTBRIDGE_LOAD(load_float16,
                         hn::PromoteTo(d, hn::LoadU(float16s, y.at<hwy::float16_t>(k))));
          ORTBRIDGE_LINK(round_to_float16, hn::PromoteTo(d, hn::DemoteTo(float16s, x[k])));
          ORTBRIDGE_IN_MEMORY(store_float16,
                              ORTBRIDGE_EACH(hn::StoreU(hn::DemoteTo(float16s, x[k]), float16s,
                                                        y.at<hwy::float16_t>(k))));
          case kFetch:
            ORTBRIDGE_EACH(__builtin_prefetch(y.at(k)));
            break;
          default:
            HWY_UNREACHABLE;
        }
      }
    }
  }
}

#undef ORTBRIDGE_READ
#undef ORTBRIDGE_LOAD
#undef ORTBRIDGE_LINK
#undef ORTBRIDGE_IN_MEMORY
#undef ORTBRIDGE_CASE
#undef ORTBRIDGE_EACH

// How many vectors of a row a block takes. A narrower block takes more rows.
int64_t block_width(int64_t rows, int64_t vectors) {
  const int64_t exact = std::min<int64_t>(vectors & -vectors, kBlock);
  const bool fits = rows >= kBlock / exact && (exact > 1 || vectors < 4 * kBlock);
  return fits ? exact : kBlock;
}

bool is_float16(Code code) { return code >= Code::load_float16 && code <= Code::round_to_float16; }

Bound in_window(Code code, const Rectangle& window, int64_t width) {
  const bool is_half =
      code == Code::load_bfloat16 || code == Code::store_bfloat16 || is_float16(code);
  const int64_t size = code == Code::load_bool ? 1 : (is_half ? 2 : 4);
  const int64_t row = window.row_stride * size;
  const int64_t vector = window.column_stride * kLanes * size;
  const int64_t height = kBlock / width;
  return {action(code),
          window.start(size),
          row * height,
          vector * width,
          {width > 1 ? vector : row, width > 2 ? 2 * vector : row * height / 4,
           width > 4 ? 4 * vector : row * height / 2}};
}

// A narrow block jumps between rows, which the processor does not foresee. For rows with no gaps,
// this link fetches as much as a block takes, further on and in the order of memory.
Bound fetching(const Bound& link, int64_t width) {
  constexpr int64_t kAhead = 2048;
  const int64_t vector = link.across / width;
  return {kFetch,
          link.base + link.down + kAhead,
          link.down,
          kBlock * vector,
          {vector, 2 * vector, 4 * vector}};
}

Chain::Extent run_chain(const Chain& chain, int64_t rows, int64_t columns,
                        std::span<const Rectangle> windows) {
  // Its emulation of float16 loses infinities.
  if (HWY_TARGET == HWY_SSE2 && std::ranges::any_of(chain.links, is_float16, &Chain::Link::code))
    return {};
  // A tail is left to the steps, for which it pays only beside a long row.
  if (columns < kLanes || (columns % kLanes != 0 && columns < kBlock * kLanes)) return {};
  const int64_t width = block_width(rows, columns / kLanes);
  const int64_t down = rows / (kBlock / width);
  const int64_t across = columns / kLanes / width;
  if (down * across == 0) return {};

  alignas(64) float spills[Chain::kMostValues][kBlock * kLanes];
  // A link with no operand has the index -1, and never reads its address.
  const auto in_spill = [&](Code code, int value) -> Bound {
    constexpr int64_t kVector = kLanes * sizeof(float);
    return {action(code),
            reinterpret_cast<char*>(spills[std::max(value, 0)]),
            0,
            0,
            {kVector, 2 * kVector, 4 * kVector}};
  };
  const auto is_repeated = [&](size_t w) {
    return windows[w].column_stride == 0 && w < chain.float_inputs.size() &&
           chain.float_inputs[w] >= 0;
  };
  Bound links[2 * Chain::kMostLinks + 2 * Chain::kMostValues];
  Bound* end = links;
  for (size_t w = 0; w < windows.size(); ++w) {
    if (windows[w].column_stride == 1) continue;
    if (!is_repeated(w)) return {};
    *end++ = in_window(Code::load_repeated, windows[w], width);
    *end++ = in_spill(Code::store, chain.float_inputs[w]);
  }
  const int64_t once_a_row = end - links;
  for (const auto& [code, place, index] : chain.links) {
    if (place != Place::window || width == kBlock || is_repeated(index)) continue;
    if (windows[index].row_stride == columns) {
      *end++ = fetching(in_window(code, windows[index], width), width);
    }
  }
  uint8_t streams[static_cast<int>(Code::sigmoid)] = {};
  for (const auto& [code, place, index] : chain.links) {
    if (place == Place::saved) {
      *end++ = {action(code, kSaved)};
    } else if (place == Place::constant) {
      *end++ = {action(code), rectangle_at(chain.constants[index].lanes, 0).start(0)};
    } else if (place == Place::spill || is_repeated(index)) {
      *end++ = in_spill(code, place == Place::spill ? index : chain.float_inputs[index]);
    } else {
      *end++ = in_window(code, windows[index], width);
      if (windows[index].row_stride == 0 && rows > 1) continue;
      end[-1].action =
          action(code, kFirstStream + streams[static_cast<int>(code)]++ % (kRoutes - kFirstStream));
    }
  }
  run_blocks({links, end}, once_a_row, down, across);
  return {down * (kBlock / width), across * width * kLanes};
}

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::pointwise {

Chain::Extent Chain::run(int64_t rows, int64_t columns, std::span<const Rectangle> windows) const {
  return links.empty() ? Extent() : ORTBRIDGE_DISPATCH(run_chain)(*this, rows, columns, windows);
}

}  // namespace ortbridge::kernels::pointwise
#endif
