#include "plan/executable.h"

#include <algorithm>

#include "onnx/writer.h"
#include "ops/cuda/torch_call.h"
#include "ops/index/indexing.h"
#include "passes/copy.h"
#include "plan/index_checks.h"
#include "plan/pipeline.h"
#include "plan/prologue.h"
#include "plan/schedule.h"
#include "schema/view_table.h"

namespace ortbridge::plan {
namespace {

using Kind = aten::Variable::Kind;

// How many elements lie from the first of a strided tensor to its last.
Size span_of(const Layout& layout) {
  if (product(layout.sizes) == 0) return 0;
  Size span = 1;
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    span = span + (layout.sizes[d] - 1) * layout.strides[d];
  }
  return span * min(product(layout.sizes), 1);
}

void count_nodes(const std::vector<Node*>& order, Model& model) {
  for (const Node* node : order) {
    const std::string name = node->is(kTorchOp)   ? node->text("name")
                             : node->is("Custom") ? node->text("type")
                                                  : node->name();
    if (!node->is("Constant")) ++model.node_counts[name];
    for (const TextName name : {TextName("program"), TextName("epilogue")}) {
      if (node->has(name)) model.programs.emplace_back(node->name(), node->text(name));
    }
    for (const auto& region : node->regions) count_nodes(region->order, model);
  }
}

class Compiler {
 public:
  Compiler(const aten::Graph& source, const Partition& partition, const Settings& settings)
      : source_(source),
        partition_(partition),
        settings_(settings),
        lowerer_(source),
        graph_(settings.target),
        b_(graph_),
        values_(source.values.size()) {}

  Executable run() {
    result_.target = settings_.target;
    result_.argument_count = partition_.inputs.size();
    read_symbols();
    for (int i = 0; i < partition_.inputs.size(); ++i) add_argument(i);
    for (const int node : partition_.nodes) lowerer_.lower(b_, node, values_);
    add_outputs();

    result_.layers = optimize_whole(graph_, settings_.optimize, settings_.quantization);
    const size_t prepared_from = graph_.inputs().size();
    if (const auto prologue = wants_prologue() ? split_prologue(graph_) : nullptr) {
      for (Recipe& recipe : separate_recipes(*prologue)) add_recipe(recipe);
    }
    allow_any_strides(graph_, first_free_);
    optimize_part(graph_, settings_.optimize);
    if (settings_.checks_indices) check_indices_on_host(graph_);
    const std::vector<Window> windows = settle_outputs(graph_, first_free_);
    result_.main = write(graph_, prepared_from);
    place_results(windows);
    return std::move(result_);
  }

 private:
  bool on_gpu() const { return settings_.target.has_cuda_kernels(); }

  // A GPU works out masks and positions faster than it reads them.
  bool wants_prologue() const {
    return (settings_.optimize || !result_.layers.empty()) &&
           (!on_gpu() || std::ranges::any_of(graph_.inputs(), &Value::frozen));
  }

  void add_recipe(Recipe& recipe) {
    Graph& graph = *recipe.graph;
    for (size_t i = 0; i < recipe.sources.size(); ++i) {
      parameters_[graph.inputs()[i].name()] = parameters_.at(recipe.sources[i]);
    }
    optimize_part(graph, true);
    settle_outputs(graph, graph.outputs().size());
    Model& model = result_.prologue.emplace_back(write(graph, graph.inputs().size()));
    for (size_t i = 0; i < recipe.places.size(); ++i) model.fetches.at(i).place = recipe.places[i];
  }

  bool is_read_from_arguments(const std::string& symbol) const {
    return std::ranges::count(result_.symbols, symbol, &SymbolSource::symbol) != 0;
  }

  void read_symbols() {
    for (const bool from_strides : {false, true}) {
      for (int i = 0; i < partition_.inputs.size(); ++i) {
        for (SymbolSource source : symbol_sources(source_, partition_.inputs[i])) {
          source.value = i;
          if ((source.part == SymbolSource::Part::stride) == from_strides &&
              !is_read_from_arguments(source.symbol)) {
            result_.symbols.push_back(source);
          }
        }
      }
    }
  }

  // ONNX Runtime sees the memory as it lies, and the graph a view of that.
  void add_argument(int place) {
    const int id = partition_.inputs[place];
    const aten::Variable& traced = source_.values[id];
    places_[id] = place;
    if (traced.kind != Kind::tensor) return;
    const auto& [dtype, sizes] = traced.type;
    Layout layout{sizes, traced.strides, 0};
    std::optional<Integers> order = dense_order(sizes, layout.strides);
    if (!order && !settings_.target.has_our_kernels()) {
      layout.strides = dense_strides(sizes);
      order = dense_order(sizes, layout.strides);
    }
    const Shape shape = order ? permuted(sizes, *order) : Shape{span_of(layout)};
    // Any byte but 0 is true, and ONNX Runtime's own kernels take a true bool to be 1.
    const bool as_bytes = dtype == DType::boolean && !settings_.target.has_our_kernels();
    Value input =
        graph_.add_input(traced.name, {as_bytes ? DType::uint8 : dtype, shape}, traced.frozen);
    if (as_bytes) input = b_.ne(input, 0);
    values_[id] = order ? b_.transpose(input, inverse_permutation(*order))
                        : b_.strided(input, 0, sizes, layout.strides);
    parameters_[traced.name] = {place, traced.name, dtype, layout, false, traced.is_handle};
  }

  // The value whose memory `id` shares, as far as this partition can lay it out.
  int base_of(int id) const {
    const aten::Variable& value = source_.values[id];
    if (places_.contains(id)) return id;
    const aten::Node& node = source_.nodes[*value.producer];
    if (node.kind != aten::Node::Kind::view && node.op != "aten.copy_.default") return id;
    const int base = base_of(tensor_arguments(node)[0]);
    const aten::Variable& whole = source_.values[base];
    std::vector<std::string> symbols;
    (value.offset - whole.offset).collect_symbols(symbols);
    const auto is_known = [&](const std::string& symbol) {
      return is_read_from_arguments(symbol) || graph_.binding(symbol);
    };
    const bool keeps_layout = places_.contains(base) ||
                              (dense_order(whole.type.shape, whole.strides) && whole.offset == 0);
    return keeps_layout && std::ranges::all_of(symbols, is_known) ? base : id;
  }

  // A few operators, such as empty_strided and slice_scatter, give a tensor with gaps in it.
  Value spread_out(Value x, const Layout& layout) {
    const Size span = span_of(layout);
    const Value places = b_.strided(b_.iota(span), 0, layout.sizes, layout.strides);
    return scatter_elements(b_, b_.zeros({x.dtype(), {span}}), 0, b_.flatten(places),
                            b_.flatten(x));
  }

  // Until place_results, the index of a fetch is that of a graph output.
  Result exact_result(int id) {
    const aten::Variable& value = source_.values[id];
    const int base = base_of(id);
    const Shape& sizes = value.type.shape;
    if (base != id) {
      const Layout layout{sizes, value.strides, value.offset - source_.values[base].offset};
      if (places_.contains(base)) return {Result::Kind::view_of_argument, places_[base], layout};
      return {Result::Kind::view_of_fetch, exact_result(base).index, layout};
    }
    const Integers order = memory_order(sizes, value.strides);
    const auto [entry, fresh] = outputs_.emplace(id, graph_.outputs().size());
    const bool is_view = source_.nodes[*value.producer].kind == aten::Node::Kind::view;
    if (!is_view && is_constant(sizes) && is_constant(value.strides) && product(sizes) != 0 &&
        !dense_order(sizes, value.strides)) {
      const Layout layout{sizes, value.strides, 0};
      if (fresh) graph_.add_output(spread_out(values_[id], layout));
      return {Result::Kind::view_of_fetch, entry->second, layout};
    }
    if (fresh) graph_.add_output(b_.transpose(values_[id], order));
    const Shape strides =
        dense_order(sizes, value.strides)
            ? value.strides
            : permuted(dense_strides(permuted(sizes, order)), inverse_permutation(order));
    return {Result::Kind::view_of_fetch, entry->second, {sizes, strides, 0}, 0, true};
  }

  void add_outputs() {
    std::vector<int> free;
    std::map<int, int> first_place;
    std::vector<std::string> symbols;
    for (int place = 0; place < partition_.outputs.size(); ++place) {
      const int id = partition_.outputs[place];
      Result& result = result_.results.emplace_back();
      if (id < 0) continue;
      const aten::Variable& value = source_.values[id];
      if (const auto [entry, fresh] = first_place.emplace(id, place); !fresh) {
        result.same_as = entry->second;
      } else if (places_.contains(id)) {
        result = {Result::Kind::argument, places_[id]};
      } else if (value.kind == Kind::integer) {
        result = {.kind = Result::Kind::integer, .integer = value.integer};
      } else if (place < partition_.first_saved_output || places_.contains(base_of(id)) ||
                 outputs_.contains(base_of(id))) {
        result = exact_result(id);
      } else {
        free.push_back(place);
      }
      collect_symbols(value, symbols);
      result.layout.offset.collect_symbols(symbols);
    }
    for (const std::string& symbol : symbols) {
      if (is_read_from_arguments(symbol) || !graph_.binding(symbol)) continue;
      result_.fetched_symbols.emplace_back(symbol, graph_.outputs().size());
      graph_.add_output(graph_.binding(symbol));
    }
    first_free_ = graph_.outputs().size();
    for (const int place : free) {
      result_.results[place] = {Result::Kind::view_of_fetch,
                                static_cast<int>(graph_.outputs().size())};
      graph_.add_output(values_[partition_.outputs[place]]);
    }
  }

  // Exact outputs kept their places.
  void place_results(const std::vector<Window>& windows) {
    for (size_t i = first_free_; i < result_.main.fetches.size(); ++i) {
      result_.main.fetches[i].saved = true;
    }
    for (size_t place = 0; place < result_.results.size(); ++place) {
      Result& result = result_.results[place];
      if (result.kind != Result::Kind::view_of_fetch) continue;
      if (result.index >= first_free_) {
        const Window& window = windows[result.index];
        result.index = settled_places_.at(window.buffer.id());
        result.layout = {window.sizes, window.strides, window.offset};
      }
      result_.main.fetches[result.index].is_handle =
          source_.values[partition_.outputs[place]].is_handle;
    }
  }

  // Inputs from `prepared_from` on are outputs of the prologue.
  Model write(Graph& graph, size_t prepared_from) {
    Model model;
    settled_places_.clear();
    for (Value output : graph.outputs())
      settled_places_.emplace(output.id(), settled_places_.size());
    const size_t symbols_from = graph.inputs().size();
    std::vector<Shape> fed_sizes;
    const auto feed = [&](const std::string& name, const Shape& sizes) {
      fed_sizes.push_back(sizes);
      return graph.add_input(name, {DType::int64, {std::ssize(sizes)}});
    };
    std::vector<Node*> order = finish(
        graph, [&](const std::string& symbol) { return feed(symbol, {Size::symbol(symbol)}); },
        settings_);
    if (order.empty()) return model;
    // The tables of a GPU's graph. Computed in the graph, they would lie on the device.
    for (Node* node : order) {
      if (!node->is("sizes")) continue;
      graph.replace(node->output(),
                    feed("table_" + std::to_string(node->id), node->sizes("sizes")));
    }
    std::erase_if(order, [](const Node* node) { return node->is("sizes"); });
    if (graph.outputs().empty()) add_token(graph, order);
    enforce(graph, order);

    const bool is_main = &graph == &graph_;
    const std::vector<int> read_until = on_gpu() ? last_reads(graph, order)
                                        : is_main && settings_.target.has_cpu_kernels()
                                            ? announce_last_reads(graph, order)
                                            : std::vector<int>(graph.value_count());
    for (size_t i = 0; i < graph.inputs().size(); ++i) {
      const Value input = graph.inputs()[i];
      if (input.users().empty()) {
        graph.set_name(input, "");
      } else if (i >= symbols_from) {
        model.feeds.push_back({Feed::From::sizes, 0, {DType::int64, fed_sizes[i - symbols_from]}});
      } else if (i >= prepared_from) {
        model.feeds.push_back(
            {Feed::From::prologue, static_cast<int>(i - prepared_from), input.type()});
      } else {
        model.feeds.push_back({Feed::From::parameter, static_cast<int>(model.parameters.size()),
                               input.type(), read_until[input.id()]});
        model.parameters.push_back(parameters_.at(input.name()));
        model.parameters.back().written = std::ranges::any_of(input.users(), [&](const Node* user) {
          return user->in_place && user->input(1) == input;
        });
      }
    }
    for (Value output : graph.outputs()) {
      std::vector<std::string> symbols;
      for (const Size& size : output.shape()) size.collect_symbols(symbols);
      const auto is_known = [&](const std::string& name) { return is_read_from_arguments(name); };
      graph.set_name(output, "output_" + std::to_string(model.fetches.size()));
      model.fetches.push_back({output.type(), !std::ranges::all_of(symbols, is_known)});
    }
    count_nodes(order, model);
    for (const Node* node : order) model.origins.emplace_back(node->id, node->position);
    model.bytes = onnx::write_model(graph, order, {!settings_.target.has_our_kernels()});
    return model;
  }

  // A graph that only has effects still needs an output.
  void add_token(Graph& graph, std::vector<Node*>& order) const {
    Builder b(graph);
    const Value nothing = b.integers({});
    order.push_back(nothing.producer());
    if (on_gpu()) order.push_back(b.integers({kWholeBuffer}).producer());
    const Value token = on_gpu() ? b.fused("Concat", {order.back()->output(), nothing},
                                           {nothing.type()}, {{"axis", 0}})[0]
                                 : b.onnx("Identity", {nothing}, nothing.type());
    graph.add_output(token);
    order.push_back(token.producer());
  }

  const aten::Graph& source_;
  const Partition& partition_;
  Settings settings_;
  Lowerer lowerer_;
  Graph graph_;
  Builder b_;
  Values values_;
  // By the index of a source value: its place among the arguments, and among the graph's outputs.
  std::map<int, int> places_;
  std::map<int, int> outputs_;
  // By the id of a buffer that settle_outputs chose.
  std::map<int, int> settled_places_;
  std::map<std::string, Parameter> parameters_;
  size_t first_free_ = 0;
  Executable result_;
};

}  // namespace

Executable compile(const aten::Graph& graph, const Partition& partition, const Settings& settings) {
  return Compiler(graph, partition, settings).run();
}

}  // namespace ortbridge::plan
