// Deals tasks to a team. Each member takes its own stretch of them, and then helps with the
// others'. So a thread reads memory in order, and often finds there what it wrote before.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace ortbridge::kernels {

class TaskShares {
 public:
  TaskShares(int64_t tasks, int64_t team) : shares_(team) {
    for (int64_t i = 0; i < team; ++i) {
      shares_[i].next = tasks / team * i + std::min(i, tasks % team);
      shares_[i].end = shares_[i].next + tasks / team + (i < tasks % team ? 1 : 0);
    }
  }

  // Runs body(task, member) until no task is left.
  void work(int member, const std::function<void(int64_t, int)>& body) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(member + i) % shares_.size()];
      for (int64_t task = share.next++; task < share.end; task = share.next++) body(task, member);
    }
  }

  void cancel() {
    for (Share& share : shares_) share.next = share.end;
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Share> shares_;
};

}  // namespace ortbridge::kernels
