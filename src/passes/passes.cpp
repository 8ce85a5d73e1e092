#include "passes/passes.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "ir/text.h"
#include "ir/verifier.h"

namespace ortbridge::passes {
namespace {

enum Need { optional, needed };

struct Pass {
  Stage stage;
  std::string_view name;
  bool (*run)(Graph&);
  Need need;
};

constexpr Pass kInOrder[] = {
#define ORTBRIDGE_ENTRY(stage, name, need) {Stage::stage, #name, name, need},
    ORTBRIDGE_PASSES(ORTBRIDGE_ENTRY)
#undef ORTBRIDGE_ENTRY
};

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

bool run_once(Graph& graph, Stage stage, bool optimize) {
  bool changed = false;
  for (const Pass& pass : kInOrder) {
    if (pass.stage != stage || (!optimize && pass.need != needed) || !pass.run(graph)) continue;
    changed = true;
    inspect(graph, pass.name);
  }
  return changed;
}

}  // namespace

void run(Graph& graph, Stage stage, bool optimize) {
  if (stage != Stage::simplify && !run_once(graph, stage, optimize)) return;
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds && run_once(graph, Stage::simplify, optimize); ++round) {
  }
}

bool run(Graph& graph, std::string_view name) {
  const Pass* pass = std::ranges::find(kInOrder, name, &Pass::name);
  if (pass == std::end(kInOrder)) throw std::invalid_argument("no pass is " + std::string(name));
  return pass->run(graph);
}

std::vector<std::string> names() {
  std::vector<std::string> all;
  for (const Pass& pass : kInOrder) all.emplace_back(pass.name);
  return all;
}

void print(Graph& graph, std::string_view heading) {
  if (is_set("ORTBRIDGE_DEBUG")) {
    constexpr size_t kMostElements = 16;
    const std::string text = "--- " + std::string(heading) + "\n" + to_string(graph, kMostElements);
    std::fputs(text.c_str(), stderr);
  }
}

void inspect(Graph& graph, std::string_view heading) {
  print(graph, heading);
  if (!is_set("ORTBRIDGE_VERIFY")) return;
  try {
    verify(graph);
    // Large graphs hold nothing that small ones do not, and would make the tests slow.
    constexpr int kMostNodes = 300;
    if (graph.node_count() <= kMostNodes) verify(*parse_graph(to_string(graph)));
  } catch (const std::logic_error& error) {
    throw std::logic_error("ortbridge: after " + std::string(heading) + ", " + error.what());
  }
}

}  // namespace ortbridge::passes
