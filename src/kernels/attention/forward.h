#pragma once

#include "kernels/attention/problem.h"

namespace ortbridge::kernels::attention {

// Writes the outputs of Attention.
void attend(Context& context, Problem& problem);

}  // namespace ortbridge::kernels::attention
