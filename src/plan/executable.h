// A compiled partition: its ONNX models, and all that a call needs to know about their signatures.
#pragma once

#include <map>

#include "ops/lower.h"
#include "plan/partition.h"
#include "plan/settings.h"

namespace ortbridge::plan {

struct Layout {
  Shape sizes;
  Shape strides;
  Size offset;
};

// A tensor argument. One that comes with other strides is copied.
struct Parameter {
  int argument = 0;
  std::string name;
  DType dtype = DType::unsupported;
  Layout layout;
  bool written = false;
  // The graph gets the address of its handle: see aten::Variable::is_handle.
  bool is_handle = false;
};

// An input of a model.
struct Feed {
  enum class From { parameter, prologue, sizes } from = From::parameter;
  // Of the parameter, or of the prologue's output.
  int index = 0;
  // For sizes, the input is a vector on the host that holds this shape.
  Type type;
  // How many of our kernels have run when the last that reads it has. 0 if the run does not say
  // when that is.
  int read_until = 0;
};

// An output of a model.
struct Fetch {
  Type type;
  // Its sizes depend on the data, so ONNX Runtime allocates it.
  bool data_dependent = false;
  // Only our backward graph reads it.
  bool saved = false;
  bool is_handle = false;
  // In the prologue: the index by which a feed of the main model names it.
  int place = 0;
};

struct Model {
  // Empty if there is nothing to run.
  std::string bytes;
  std::vector<Parameter> parameters;
  std::vector<Feed> feeds;
  std::vector<Fetch> fetches;
  // How many nodes of each type, such as "ortbridge.Gemm", or "aten::mm" for a call of PyTorch.
  std::map<std::string, int> node_counts;
  // The type and the text of each node that runs a pointwise program.
  std::vector<std::pair<std::string, std::string>> programs;
  // For each node, the number in its name, and the index of the ATen node that it stands for.
  std::vector<std::pair<int, int>> origins;
};

// What a call returns in one place.
struct Result {
  enum class Kind { none, integer, argument, view_of_argument, view_of_fetch } kind = Kind::none;
  // Of the argument or the fetch.
  int index = 0;
  // A view of an argument has its offset from the argument's.
  Layout layout;
  Size integer;
  // It is the tensor that the fetch's other results are views of.
  bool is_base = false;
  // An earlier result that is the very same tensor, or -1.
  int same_as = -1;
};

struct Executable {
  Target target;
  size_t argument_count = 0;
  // Each `value` is the place of an argument.
  std::vector<SymbolSource> symbols;
  // Symbols that depend on the data, with the fetch that holds each.
  std::vector<std::pair<std::string, int>> fetched_symbols;
  // These run once for each set of frozen weights. Each prepares one weight, or a few that share
  // work, and has the same bytes in every graph that does the same to them.
  std::vector<Model> prologue;
  Model main;
  std::vector<Result> results;
  std::vector<LayerOutcome> layers;
};

Executable compile(const aten::Graph& graph, const Partition& partition, const Settings& settings);

}  // namespace ortbridge::plan
