// Turns index tensors into addresses, for the kernels that gather and scatter.
//
// There are two ways to index. *Slices*: k index tensors, broadcast to one shape B, stand for the k
// axes from `axis` on, and select shape[:axis] + B + shape[axis + k:]. *Elements*: one index tensor
// of the same rank gives each selected element's coordinate along `axis`, as in torch.gather.
#pragma once

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// The selected element at position p lies at p . strides + offsets[p . offset_strides] * unit.
struct Selection {
  static constexpr int64_t kSkipped = -1;

  Dims shape;
  Dims strides;  // 0 along the dimensions where only the index moves.
  const int64_t* offsets;
  Dims offset_strides;
  int64_t unit = 1;
  // If not 0, the offsets are unchecked indices along an axis of this size, and follow each other
  // in a run. Checking a run just before its use spares them a pass over memory.
  int64_t unchecked_size = 0;

  bool is_safe(const int64_t* run, int64_t length) const;
};

enum class Indexing { slices, elements };

// Reads the attributes `axis`, and `wrap`, with which a negative index counts from the end.
class Addressing {
 public:
  // With `in_place` the kernel writes an input, which may share memory with an index.
  Addressing(Indexing indexing, const AttributeReader& attributes, bool in_place = false);
  // Slices along axis 0.
  explicit Addressing(bool wrap)
      : indexing_(Indexing::slices), axis_(0), wrap_(wrap), in_place_(false) {}

  // The index tensors are the inputs from `first` on. Throws if an index is out of range, unless it
  // is `skipped`. Without `checks_all`, that may be left to Selection::is_safe.
  Selection select(Context& context, const Tensor& tensor, int first,
                   std::optional<int64_t> skipped = {}, bool checks_all = true) const;
  // `use` returns false if it met a run that is not safe, and then starts again with all checked.
  void with_selection(Context& context, const Tensor& tensor, int first,
                      std::optional<int64_t> skipped,
                      const std::function<bool(const Selection&)>& use) const;

 private:
  Indexing indexing_;
  int64_t axis_;
  bool wrap_;
  bool in_place_;
};

// Whether a dense int64 index lies in [0, size) throughout.
bool is_in_range(Context& context, const Tensor& index, int64_t size);

// Calls visit(T{}) with an unsigned type as wide as `dtype`.
template <class Visit>
void with_bits_of(DType dtype, const Visit& visit) {
  switch (size_of(dtype)) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    default:
      return visit(uint64_t{});
  }
}

}  // namespace ortbridge::kernels
