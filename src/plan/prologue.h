#pragma once

#include <functional>
#include <memory>

#include "ir/graph.h"

namespace ortbridge::plan {

// Moves what is the same in every call to a graph of its own, whose inputs have the names of the
// frozen inputs that they stand for. Its outputs, in order, become new inputs at the end of
// `graph`'s. Null if there is nothing to move.
// `may_move`, if given, is asked of each node that could be moved, after those that it reads.
std::unique_ptr<Graph> split_prologue(Graph& graph,
                                      const std::function<bool(const Node&)>& may_move = {});

// A part of a prologue that shares no computed value with the rest.
struct Recipe {
  // Nothing in it tells which graph it came from.
  std::unique_ptr<Graph> graph;
  // The prologue's name for each input, and its place for each output.
  std::vector<std::string> sources;
  std::vector<int> places;
};

std::vector<Recipe> separate_recipes(Graph& prologue);

}  // namespace ortbridge::plan
