#include "kernels/matrix/shares.h"

#include <algorithm>
#include <atomic>
#include <vector>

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
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares(team);
  for (int i = 0; i < team; ++i) {
    shares[i].next = tasks * i / team;
    shares[i].end = tasks * (i + 1) / team;
  }
  context.parallel_for(team, [&](int64_t member, int) {
    for (int i = 0; i < team; ++i) {
      Share& share = shares[(member + i) % team];
      for (int64_t task = share.next++; task < share.end; task = share.next++) {
        body(task, static_cast<int>(member));
      }
    }
  });
}

}  // namespace ortbridge::kernels
