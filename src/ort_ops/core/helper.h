// A thread that takes a share of another's work, if it is there in time.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace ortbridge::ort_ops {

using Work = void (*)(void* job, size_t member);

// Memory that is only ever prefetched, so it may have been freed.
struct Stretch {
  uintptr_t address = 0;
  size_t bytes = 0;
};

class alignas(128) Helper {
 public:
  // For the helping thread: does what it is offered, until it is dismissed. Gives how long it
  // slept.
  std::chrono::nanoseconds serve();

  // False if it works for another thread. After the job, it fetches `ahead` while it is idle.
  bool offer(Work work, void* job, size_t member, Stretch ahead);
  // Ends an offer. It waits only if the helper has begun, so never for one that has no core.
  void settle();
  // Only with no offer open.
  void dismiss();

 private:
  enum State : uint32_t { idle, reserved, offered, working, done, dismissed };

  void set(State state);
  // Until there is something else to do.
  void fetch(Stretch& stretch) const;
  // Spins, then yields its core to whoever wants it, and then sleeps. Gives how long it slept.
  template <class Test>
  std::chrono::nanoseconds wait_until(const Test& holds);

  std::atomic<State> state_ = idle;
  std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> alarms_ = 0;
  Work work_ = nullptr;
  void* job_ = nullptr;
  size_t member_ = 0;
  Stretch ahead_;
};

}  // namespace ortbridge::ort_ops
