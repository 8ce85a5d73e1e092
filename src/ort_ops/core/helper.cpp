#include "ort_ops/core/helper.h"

#include <algorithm>
#include <thread>

namespace ortbridge::ort_ops {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// Most gaps between two kernels are shorter than the first. Waking takes a tenth of the second.
constexpr microseconds kSpinning(15), kYielding(500);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Test>
std::chrono::nanoseconds Helper::wait_until(const Test& holds) {
  if (holds(state_.load())) return {};
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < kYielding; waited = Clock::now() - start) {
    for (int i = 0; i < 16; ++i) {
      if (holds(state_.load())) return {};
      relax();
    }
    if (waited > kSpinning) std::this_thread::yield();
  }
  const Clock::time_point tired = Clock::now();
  const uint32_t alarms = alarms_;
  ++sleepers_;
  // Even an offer that is withdrawn wakes it, since the next one is then near.
  if (!holds(state_.load())) alarms_.wait(alarms);
  --sleepers_;
  return Clock::now() - tired;
}

void Helper::set(State state) {
  state_ = state;
  if (sleepers_ == 0) return;
  ++alarms_;
  alarms_.notify_all();
}

void Helper::fetch(Stretch& stretch) const {
  constexpr size_t kLine = 64, kTurn = 16 * kLine;
  // 25 GB/s. A processor drops the prefetches that come faster than one core's misses are served.
  constexpr std::chrono::nanoseconds kPace(40);
  for (Clock::time_point due; stretch.bytes >= kTurn;) {
    const State state = state_.load(std::memory_order_relaxed);
    if (state == offered || state == dismissed) return;
    const Clock::time_point now = Clock::now();
    if (now < due) continue;
    due = std::max(due + kPace, now);
    for (size_t byte = 0; byte < kTurn; byte += kLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(stretch.address + byte), 0, 3);
    }
    stretch = {stretch.address + kTurn, stretch.bytes - kTurn};
  }
}

std::chrono::nanoseconds Helper::serve() {
  std::chrono::nanoseconds slept{};
  Stretch ahead;
  while (true) {
    fetch(ahead);
    slept += wait_until([](State state) { return state == offered || state == dismissed; });
    State seen = offered;
    if (state_.compare_exchange_strong(seen, working)) {
      if (ahead_.bytes > 0) ahead = ahead_;
      work_(job_, member_);
      set(done);
    } else if (seen == dismissed) {
      return slept;
    }
  }
}

bool Helper::offer(Work work, void* job, size_t member, Stretch ahead) {
  if (State seen = idle; !state_.compare_exchange_strong(seen, reserved)) return false;
  work_ = work;
  job_ = job;
  member_ = member;
  ahead_ = ahead;
  set(offered);
  return true;
}

void Helper::settle() {
  if (State seen = offered; state_.compare_exchange_strong(seen, idle)) return;
  while (state_ != done) wait_until([](State state) { return state == done; });
  state_ = idle;
}

void Helper::dismiss() { set(dismissed); }

}  // namespace ortbridge::ort_ops
