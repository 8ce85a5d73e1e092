// A cache of keys or values is a store [B, slots, G, capacity, width], filled up to `length`.
//
// Append(store, length, new) {slot} writes `new` [B, G, L, width] there, and gives a copy of all
// that the slot then holds. CachedAttention(query, key, value, mask?, length, key_store,
// value_store) {slot} does so for the keys and the values, and attends to them where they lie.
#include "kernels/attention/forward.h"
#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels::attention {
namespace {

// Gives the filled part of the slot.
Tensor append(Context& context, const Tensor& store, int64_t slot, const Tensor& length,
              const Tensor& fresh) {
  require(length.numel() == 1, "the length must be one number, not ", length.shape);
  const int64_t held = *length.as<int64_t>(), count = fresh.shape[2];
  const Dims& all = store.shape;
  require(fresh.shape == Dims{all[0], all[2], count, all[4]} && slot >= 0 && slot < all[1] &&
              held >= 0 && held <= all[3] - count,
          "slot ", slot, " of a store ", all, " has no room for ", fresh.shape, " after ", held);
  const Dims strides{store.strides[0], store.strides[2], store.strides[3], store.strides[4]};
  // The strides of an empty store may be of any size.
  const auto width = static_cast<int64_t>(store.numel() == 0 ? 0 : size_of(store.dtype));
  char* start = store.as<char>() + slot * store.strides[1] * width;
  copy(context, fresh, {start + held * strides[2] * width, store.dtype, fresh.shape, strides});
  return {start, store.dtype, {all[0], all[2], held + count, all[4]}, strides};
}

class Append : public Kernel {
 public:
  explicit Append(const AttributeReader& attributes)
      : slot_(attributes.integer("slot").value_or(0)) {}

  void run(Context& context) const override {
    const DType dtype = context.input(0).dtype;
    const Tensor all = append(context, context.input(0, dtype, 5), slot_,
                              context.input(1, DType::int64), context.input(2, dtype, 4));
    copy(context, all, context.output(0, dtype, all.shape));
  }

 private:
  int64_t slot_;
};

class CachedAttention : public Kernel {
 public:
  explicit CachedAttention(const AttributeReader& attributes)
      : settings_(attributes, false), slot_(attributes.integer("slot").value_or(0)) {}

  void run(Context& context) const override {
    const auto all = [&](int store, int fresh) {
      return append(context, context.input(store, DType::float32, 5), slot_,
                    context.input(4, DType::int64), context.input(fresh, DType::float32, 4));
    };
    Problem problem(context, settings_, all(5, 1), all(6, 2));
    attend(context, problem);
  }

 private:
  Settings settings_;
  int64_t slot_;
};

const Register<Append> kAppend("Append");
const Register<CachedAttention> kCachedAttention("CachedAttention");

}  // namespace
}  // namespace ortbridge::kernels::attention
