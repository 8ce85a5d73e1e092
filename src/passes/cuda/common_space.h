// Brings two formulas to one shape and one set of reduced axes, so that a kernel can run both.
#pragma once

#include "passes/formula.h"

namespace ortbridge {

// Gives `formula` the shape and the axes of `space`, unless an input would have to be copied. One
// that has an element for each of the other's totals becomes a formula of totals.
bool fit_into(Builder& b, Formula& formula, const Formula& space);

// Whether it reduces axes other than the last.
bool reduces_columns(const Formula& formula);

// Turns the sums of `formula`'s columns into partial sums of a kernel that walks the rows of
// `space`.
bool fit_columns_into_rows(Builder& b, Formula& formula, const Formula& space);

// Whether the kernel has enough blocks for a GPU. If anything reads a total for each element again,
// blocks cannot share the reduced axes.
bool fills_a_gpu(const Formula& formula);

}  // namespace ortbridge
