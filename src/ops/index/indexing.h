// Gathering, scattering and sorting for other lowerings to build on. kernels/index/addressing.h
// says what slices and elements are. An index that is out of range raises when the graph runs.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

// Whether a negative index counts from the end or is an error.
enum class Negative { refused, wraps };

// x[:, ..., indices...], with the indices from `axis` on.
Value gather_slices(Builder& b, Value x, int axis, const Values& indices,
                    Negative negative = Negative::refused);
// torch.gather.
Value gather_elements(Builder& b, Value x, int axis, Value index);

// x with `values` written to those places. `reduction` is none, add, mul, max or min; all but the
// first widen 16-bit floats. Values that meet are applied in order.
Value scatter_slices(Builder& b, Value x, int axis, const Values& indices, Value values,
                     const std::string& reduction = "none", Negative negative = Negative::refused);
Value scatter_elements(Builder& b, Value x, int axis, Value index, Value values,
                       const std::string& reduction = "none");

// `count` rows, each the sum of the slices of `values` whose index names it. The index `skip`
// names none.
Value sum_into_rows(Builder& b, Value values, Value index, const Size& count,
                    std::optional<int64_t> skip = {});

// The coordinates of the true elements, as int64 [mask.rank(), count]. If the count is not given it
// becomes a new symbol.
Value true_coordinates(Builder& b, Value mask, const std::optional<Size>& count = {});

// For each position below `count`, the segment it lies in: how many of `ends` are not beyond it.
Value segment_of_each(Builder& b, Value ends, const Size& count);

struct Sorted {
  Value values, indices;
};
// Stable. NaN counts as the largest number.
Sorted sort(Builder& b, Value x, int axis);

}  // namespace ortbridge
