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
    drain(shares_[member], member, body);
    // All move on together, so that no member looks at a share that is known to be done.
    for (size_t open = first_open_; open < shares_.size();) {
      drain(shares_[open], member, body);
      if (first_open_.compare_exchange_strong(open, open + 1)) ++open;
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

  static void drain(Share& share, int member, const std::function<void(int64_t, int)>& body) {
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      if (const int64_t task = share.next++; task < share.end) body(task, member);
    }
  }

  std::vector<Share> shares_;
  std::atomic<size_t> first_open_ = 0;
};

}  // namespace ortbridge::kernels
