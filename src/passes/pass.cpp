#include "passes/pass.h"

#include <cstdio>
#include <cstdlib>
#include <tuple>

namespace ortbridge {
namespace {

using Key = std::tuple<Stage, int, std::string>;

std::map<Key, std::function<bool(Graph&)>>& passes() {
  static std::map<Key, std::function<bool(Graph&)>> in_order;
  return in_order;
}

bool run_once(Graph& graph, Stage stage) {
  bool changed = false;
  for (const auto& [key, run] : passes()) {
    if (std::get<Stage>(key) != stage || !run(graph)) continue;
    changed = true;
    if (stage != Stage::simplify) debug_print(graph, std::get<std::string>(key));
  }
  return changed;
}

}  // namespace

Pass::Pass(const char* name, Stage stage, std::function<bool(Graph&)> run, int order) {
  passes()[{stage, order, name}] = std::move(run);
}

void run_passes(Graph& graph, Stage stage) {
  if (stage != Stage::simplify && !run_once(graph, stage)) return;
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds && run_once(graph, Stage::simplify); ++round) {
  }
  if (stage == Stage::simplify) debug_print(graph, "simplify");
}

void debug_print(Graph& graph, std::string_view heading) {
  const char* debug = std::getenv("ORTBRIDGE_DEBUG");
  if (debug == nullptr || std::string_view(debug) != "1") return;
  std::fputs(("--- " + std::string(heading) + "\n" + to_string(graph)).c_str(), stderr);
}

}  // namespace ortbridge
