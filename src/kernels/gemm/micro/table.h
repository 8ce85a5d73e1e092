// A table of micro-kernels has a row for each kind of processor, the best first.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/core/simd.h"

namespace ortbridge::kernels {

// What a row needs of the processor.
struct Needs {
  Simd target = Simd::baseline;
  Extension extension = Extension::none;

  bool are_met() const { return target == simd_target() && has_extension(extension); }
};

// The first row that can run and that `suits`, or null.
template <class Row, size_t N, class Test>
const Row* first_row(const Row (&table)[N], Test suits) {
  const Row* row =
      std::ranges::find_if(table, [&](const Row& r) { return suits(r) && r.needs.are_met(); });
  return row == std::end(table) ? nullptr : row;
}

}  // namespace ortbridge::kernels
