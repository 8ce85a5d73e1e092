// The cells of Recurrent and RecurrentGrad. Widths are in multiples of the hidden size.
#pragma once

#include <cstdint>
#include <string_view>

namespace ortbridge {

struct Cell {
  enum Kind : uint8_t { lstm, gru, tanh, relu } kind;
  std::string_view name;
  // In PyTorch's order: input, forget, cell and output; or reset, update and new.
  int64_t gates;
  // The hidden state, and for an LSTM the cell's.
  int64_t states;
  // What a step keeps for its gradient. An LSTM: its gates and its new cell state. A GRU: its
  // gates, and the hidden state's share of the new gate before the reset.
  int64_t saved;
};

inline constexpr Cell kCells[] = {{Cell::lstm, "lstm", 4, 2, 5},
                                  {Cell::gru, "gru", 3, 1, 4},
                                  {Cell::tanh, "tanh", 1, 1, 0},
                                  {Cell::relu, "relu", 1, 1, 0}};

// Null if there is none.
constexpr const Cell* find_cell(std::string_view name) {
  for (const Cell& cell : kCells) {
    if (cell.name == name) return &cell;
  }
  return nullptr;
}

}  // namespace ortbridge
