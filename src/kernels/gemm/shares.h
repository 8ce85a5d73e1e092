// Runs tasks whose neighbours use the same packed operand.
#pragma once

#include <functional>

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// Up to here, a product spends its time on reading the weight.
inline constexpr int64_t kMostWaitingRows = 16;

// How many threads a job of this many multiplications repays.
int team_for(const Context& context, double multiplications);

// Runs body(task, member) for each task in [0, tasks), with `member` below `team`. See TaskShares.
void run_in_shares(Context& context, int team, int64_t tasks,
                   const std::function<void(int64_t, int)>& body);

}  // namespace ortbridge::kernels
