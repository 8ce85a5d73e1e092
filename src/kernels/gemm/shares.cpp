#include "kernels/gemm/shares.h"

#include <algorithm>

#include "kernels/core/task_shares.h"

namespace ortbridge::kernels {

int team_for(const Context& context, double multiplications) {
  // A few microseconds of work, which is what handing it over costs.
  constexpr double kLeastShare = 400'000;
  return static_cast<int>(std::clamp<double>(multiplications / kLeastShare, 1, context.workers()));
}

void run_in_shares(Context& context, int team, int64_t tasks,
                   const std::function<void(int64_t, int)>& body) {
  if (team == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  TaskShares shares(tasks, team);
  context.parallel_for(team,
                       [&](int64_t member, int) { shares.work(static_cast<int>(member), body); });
}

}  // namespace ortbridge::kernels
