// Each node gets the lowest level that follows its inputs. PyTorch runs the even levels, and each
// odd level is a partition. Views and size arithmetic cost nothing, so they get no level of their
// own: they are repeated wherever they are read.
#include "plan/partition.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "ops/lower.h"
#include "ops/registry.h"

namespace ortbridge::plan {
namespace {

using Kind = aten::Node::Kind;
enum class Home { torch, runtime, anywhere };

class Partitioner {
 public:
  Partitioner(const aten::Graph& graph, const Target& target) : graph_(graph), lowerer_(graph) {
    for (int i = 0; i < graph.nodes.size(); ++i) homes_.push_back(home_of(i, target));
    for (const int view : views_placed_by_torch()) homes_[view] = Home::torch;
    leave_aliased_writes_to_torch();
  }

  Plan run() {
    if (std::ranges::count(homes_, Home::torch) == 0) return whole();
    assign_levels();
    for (int i = 0; i < graph_.nodes.size(); ++i) {
      if (homes_[i] == Home::torch) run_in_torch(i);
      if (homes_[i] == Home::runtime) run_in_partition(i, levels_[i]);
    }
    for (const int output : graph_.outputs) {
      if (output >= 0) give_to_torch(output);
    }
    for (auto& [level, group] : groups_) {
      if (level % 2 == 0) {
        plan_.steps.insert(plan_.steps.end(), group.nodes.begin(), group.nodes.end());
      } else {
        plan_.steps.emplace_back(Partition{{group.nodes.begin(), group.nodes.end()},
                                           {group.inputs.begin(), group.inputs.end()},
                                           {group.outputs.begin(), group.outputs.end()}});
      }
    }
    return plan_;
  }

 private:
  struct Group {
    std::set<int> nodes, inputs, outputs;
  };

  // Our collectives have finished when they return. Only PyTorch can wait for one of its own.
  bool waits_for_torch(const aten::Node& node) const {
    if (!node.op.starts_with("_c10d_functional.wait_tensor")) return false;
    return std::ranges::any_of(node.uses, [&](int value) {
      const std::optional<int> source = graph_.values[base_of(value)].producer;
      return !source || homes_[*source] != Home::runtime;
    });
  }

  bool only_torch_knows(const std::string& symbol) const {
    const SymbolSource* source = lowerer_.source_of(symbol);
    if (source == nullptr) return true;
    const std::optional<int> producer = graph_.values[source->value].producer;
    return producer && graph_.nodes[*producer].kind == Kind::size;
  }

  // The views that lead to an output whose place in its base only PyTorch can work out. A copy will
  // not do: the output has to share the base's memory.
  std::set<int> views_placed_by_torch() const {
    std::set<int> found;
    for (const int output : graph_.outputs) {
      if (output < 0) continue;
      std::vector<int> chain;
      const aten::Variable* base = &graph_.values[output];
      while (base->producer && graph_.nodes[*base->producer].kind == Kind::view) {
        chain.push_back(*base->producer);
        base = &graph_.values[graph_.nodes[chain.back()].uses.at(0)];
      }
      std::vector<std::string> symbols;
      (graph_.values[output].offset - base->offset).collect_symbols(symbols);
      if (std::ranges::any_of(symbols, [&](const auto& s) { return only_torch_knows(s); })) {
        found.insert(chain.begin(), chain.end());
      }
    }
    return found;
  }

  int base_of(int value) const {
    std::optional<int> source = graph_.values[value].producer;
    while (source && graph_.nodes[*source].kind == Kind::view) {
      value = graph_.nodes[*source].uses.at(0);
      source = graph_.values[value].producer;
    }
    return value;
  }

  // What PyTorch makes of an input may share its memory, as a view of another dtype does. A
  // partition could not know, and might write the input before it has read that.
  void leave_aliased_writes_to_torch() {
    std::set<int> read_by_torch;
    for (int i = 0; i < graph_.nodes.size(); ++i) {
      const aten::Node& node = graph_.nodes[i];
      if (node.op == "aten.copy_.default" && read_by_torch.contains(base_of(node.uses.at(0)))) {
        homes_[i] = Home::torch;
      } else if (homes_[i] == Home::torch &&
                 (node.kind == Kind::operation || node.kind == Kind::view)) {
        for (const int value : node.uses) read_by_torch.insert(base_of(value));
      }
    }
  }

  // A graph on a GPU never waits for the device, nor keeps a collective from running beside it.
  const char* why_between_gpu_graphs(int index) const {
    const aten::Node& node = graph_.nodes[index];
    if (!node.refusal.empty() || find_lowering(node.op) == nullptr) return nullptr;
    if (node.op.starts_with("_c10d_functional.")) return "runs beside the graph on a GPU";
    const auto checks_errors = [](const auto& argument) {
      const bool* flag = std::get_if<bool>(&argument.second.held);
      return argument.first == "check_errors" && flag != nullptr && *flag;
    };
    const bool needs_host = lowerer_.defines_symbol(index) ||
                            std::ranges::any_of(node.arguments, checks_errors) ||
                            node.op.starts_with("aten._assert_scalar") ||
                            node.op.starts_with("aten._linalg_check_errors");
    return needs_host ? "needs a value on the host" : nullptr;
  }

  Home home_of(int index, const Target& target) {
    const Kind kind = graph_.nodes[index].kind;
    if (kind == Kind::python || waits_for_torch(graph_.nodes[index])) return Home::torch;
    if (const char* why = target.has_cuda_kernels() ? why_between_gpu_graphs(index) : nullptr) {
      plan_.refusals.push_back({index, why, false});
      return Home::torch;
    }
    const std::string reason = lowerer_.refusal(index, target);
    if (kind == Kind::size) {
      return reason.empty() && !lowerer_.defines_symbol(index) ? Home::anywhere : Home::torch;
    }
    if (!reason.empty()) {
      plan_.refusals.push_back({index, reason});
      return Home::torch;
    }
    return kind == Kind::view && !lowerer_.defines_symbol(index) ? Home::anywhere : Home::runtime;
  }

  Plan whole() {
    Partition all{std::vector<int>(graph_.nodes.size()), graph_.inputs, graph_.outputs,
                  graph_.first_saved_output};
    std::iota(all.nodes.begin(), all.nodes.end(), 0);
    return {.steps = {all}, .whole = true};
  }

  // What a partition needs in order to run the node.
  std::vector<int> needs_of(int index) const {
    const aten::Node& node = graph_.nodes[index];
    std::vector<int> needs = tensor_arguments(node);
    for (const std::string& symbol : symbols_of(graph_, node)) {
      const int source = lowerer_.source_of(symbol)->value;
      if (graph_.values[source].producer != index) needs.push_back(source);
    }
    return needs;
  }

  void assign_levels() {
    int floor = 0;
    int highest = 0;
    int last_in_torch = 0;
    for (int i = 0; i < graph_.nodes.size(); ++i) {
      const aten::Node& node = graph_.nodes[i];
      int level = node.barrier ? highest : floor;
      for (const auto& values : {node.uses, homes_[i] == Home::torch ? node.uses : needs_of(i)}) {
        for (const int value : values) {
          const std::optional<int> producer = graph_.values[value].producer;
          if (producer && *producer < i) level = std::max(level, levels_[*producer]);
        }
      }
      // PyTorch's nodes keep their order, in which they draw random numbers.
      if (homes_[i] == Home::torch)
        level = last_in_torch = std::max(level + level % 2, last_in_torch);
      if (homes_[i] == Home::runtime) level |= 1;
      if (node.barrier) floor = level;
      highest = std::max(highest, level);
      levels_.push_back(level);
    }
  }

  void run_in_torch(int node) {
    if (!groups_[levels_[node] + levels_[node] % 2].nodes.insert(node).second) return;
    for (const int value : graph_.nodes[node].uses) give_to_torch(value);
  }

  void give_to_torch(int value) {
    const std::optional<int> producer = graph_.values[value].producer;
    if (!producer) return;
    if (homes_[*producer] == Home::anywhere) run_in_torch(*producer);
    if (homes_[*producer] == Home::runtime) groups_[levels_[*producer]].outputs.insert(value);
  }

  void run_in_partition(int node, int level) {
    if (!groups_[level].nodes.insert(node).second) return;
    for (const int value : needs_of(node)) {
      const std::optional<int> producer = graph_.values[value].producer;
      if (producer && homes_[*producer] == Home::anywhere) {
        run_in_partition(*producer, level);
      } else if (!producer || levels_[*producer] != level) {
        groups_[level].inputs.insert(value);
        give_to_torch(value);
      }
    }
  }

  const aten::Graph& graph_;
  Lowerer lowerer_;
  std::vector<Home> homes_;
  std::vector<int> levels_;
  std::map<int, Group> groups_;
  Plan plan_;
};

}  // namespace

Plan partition(const aten::Graph& graph, const Target& target) {
  return Partitioner(graph, target).run();
}

}  // namespace ortbridge::plan
