// Brings two drafts to one shape and one set of reduced axes, so that a kernel can run both.
#pragma once

#include "passes/program_draft.h"

namespace ortbridge {

// Gives `draft` the shape and the axes of `space`, unless an input would have to be copied. One
// that has an element for each of the other's totals becomes a draft of totals.
bool fit_into(Builder& b, ProgramDraft& draft, const ProgramDraft& space);

// Whether it reduces axes other than the last.
bool reduces_columns(const ProgramDraft& draft);

// Turns the sums of `draft`'s columns into partial sums of a kernel that walks the rows of
// `space`.
bool fit_columns_into_rows(Builder& b, ProgramDraft& draft, const ProgramDraft& space);

// Whether the kernel has enough blocks for a GPU. If anything reads a total for each element again,
// blocks cannot share the reduced axes.
bool fills_a_gpu(const ProgramDraft& draft);

}  // namespace ortbridge
