// The elementwise part of one step of one sequence, for `count` neighbouring hidden units.
//
// Each pointer is at the first of those units. Gates, and what is saved, lie `units` apart.
#pragma once

#include "schema/recurrent_cells.h"

namespace ortbridge::kernels {

struct CellStep {
  int64_t count = 0;
  int64_t units = 0;
  // The input's share of the gates.
  const float* input = nullptr;
  // The previous hidden state's share. Its gates lie `hidden_stride` apart.
  const float* hidden = nullptr;
  int64_t hidden_stride = 0;
  // Both are updated. Only an LSTM has `c`.
  float* h = nullptr;
  float* c = nullptr;
  float* y = nullptr;
  // Optional.
  float* saved = nullptr;
};

void step_cell(Cell::Kind kind, const CellStep& step);

struct CellGradient {
  int64_t count = 0;
  int64_t units = 0;
  const float* y = nullptr;
  const float* saved = nullptr;
  const float* previous_h = nullptr;
  const float* previous_c = nullptr;
  const float* dy = nullptr;
  // Of the new states, and afterwards of the previous ones, but for what passes through the weight.
  float* dh = nullptr;
  float* dc = nullptr;
  // Of the input's share of the gates, and for a GRU of the hidden state's.
  float* dinput = nullptr;
  float* dhidden = nullptr;
};

void differentiate_cell(Cell::Kind kind, const CellGradient& step);

}  // namespace ortbridge::kernels
