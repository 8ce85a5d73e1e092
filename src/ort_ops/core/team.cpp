#include "ort_ops/core/team.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <memory>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/core/caches.h"
#include "ort_ops/core/openmp.h"

namespace ortbridge::ort_ops {
namespace {

using Clock = std::chrono::steady_clock;

// Our own threads, which start when they are first needed, and never end.
class Pool {
 public:
  explicit Pool(int most) : helpers_(most) {}

  // Fewer than `wanted` if the system has no more threads to give.
  std::span<Helper> at_least(size_t wanted) {
    if (started_ < std::min(wanted, helpers_.size())) start(std::min(wanted, helpers_.size()));
    return {helpers_.data(), started_};
  }

 private:
  void start(size_t wanted) {
    const std::scoped_lock lock(mutex_);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; started_ < wanted; ++started_)
        std::thread(&Helper::serve, &helpers_[started_]).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  std::vector<Helper> helpers_;
  std::atomic<size_t> started_ = 0;
  std::mutex mutex_;
};

struct {
  OpenMp openmp;
  int size = 1;
  bool follows = false;
  Pool* pool = nullptr;
  std::atomic<int> runs = 0;
} team;

struct Run {
  int threads;
  std::span<Helper> borrowed;
  bool had_work = false;
  std::vector<Helper*> hired;
  // The entry of the last weight that was streamed, and the weight that should follow it.
  Stretch* after_last = nullptr;
  Stretch expected;
};

thread_local Run* current = nullptr;

// Gives up borrowing for a while when the borrowed threads have to wait for a core.
class Borrower {
 public:
  bool is_allowed = false;

  bool is_ready() const { return is_allowed && Clock::now() >= next_try_; }

  void lend_to(Run& run, const std::function<void()>& work) {
    std::vector<Helper> helpers(run.threads - 1);
    run.borrowed = helpers;
    const Clock::time_point start = Clock::now();
    std::atomic<bool> starved = false;
    auto member = [&](size_t i) {
      if (i == 0) {
        work();
        for (Helper& helper : helpers) helper.dismiss();
        return;
      }
      const auto before = processor_time(), slept = helpers[i - 1].serve();
      const auto whole = Clock::now() - start, lost = whole - slept - (processor_time() - before);
      if (lost > std::chrono::milliseconds(1) + whole / 8) starved = true;
    };
    team.openmp.run([](void* call, size_t i) { (*static_cast<decltype(member)*>(call))(i); },
                    &member, run.threads);
    // Once may be the system's own work.
    strain_ = starved ? std::min(strain_ + 2, 4) : std::max(strain_ - 1, 0);
    if (starved && strain_ > 2) next_try_ = Clock::now() + std::chrono::milliseconds(500);
  }

 private:
  static std::chrono::nanoseconds processor_time() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  int strain_ = 0;
  Clock::time_point next_try_;
};

thread_local Borrower borrower;

}  // namespace

void set_team(const char* pytorch, int size, bool follows, bool borrows) {
  team.openmp = OpenMp::of(pytorch);
  const bool is_found = team.openmp.parallel != nullptr;
  team.size = follows && !is_found ? worker_count() : size;
  team.follows = follows && is_found;
  team.pool = new Pool(team.size - 1);
  borrower.is_allowed = borrows && is_found;
  // Both kinds of threads stay behind in the parent.
  pthread_atfork(nullptr, nullptr, [] {
    team.pool = new Pool(team.size - 1);
    team.runs = 0;
    borrower.is_allowed = false;
  });
}

bool run_with_team(bool expects_work, const std::function<void()>& run) {
  Run own{team.follows ? std::min(team.size, team.openmp.pytorch_threads()) : team.size};
  Run* outer = std::exchange(current, &own);
  // A team of another size would make OpenMP start or end threads at each change of hands.
  if (++team.runs == 1 && expects_work && own.threads > 1 && borrower.is_ready() &&
      own.threads == team.openmp.pytorch_threads()) {
    borrower.lend_to(own, run);
  } else {
    run();
  }
  --team.runs;
  current = outer;
  return own.had_work;
}

int team_size() {
  if (current == nullptr) return worker_count();
  return std::max(1, current->threads / std::max(1, team.runs.load(std::memory_order_relaxed)));
}

void note_stream(Stretch weight) {
  if (current == nullptr) return;
  // By a hash of a weight's address. A collision only fetches the wrong one.
  constexpr int kBits = 12;
  thread_local std::vector<Stretch> successors(size_t{1} << kBits);
  if (current->after_last != nullptr) *current->after_last = weight;
  current->after_last = &successors[weight.address * 0x9E3779B97F4A7C15 >> (64 - kBits)];
  current->expected = *current->after_last;
}

bool run_on_team(Work work, void* job, size_t count) {
  if (current == nullptr) return false;
  Run& run = *current;
  run.had_work = true;
  run.hired.clear();
  run.hired.reserve(count);
  const size_t wanted = (count - 1) * team.runs;
  const Stretch next = std::exchange(run.expected, {});
  const size_t share = next.bytes / count, most = kernels::level_2_bytes() * 3 / 4;
  for (Helper& helper : run.borrowed.empty() ? team.pool->at_least(wanted) : run.borrowed) {
    const size_t member = run.hired.size() + 1;
    if (member == count) break;
    const Stretch ahead{next.address + member * share, std::min(share, most)};
    if (helper.offer(work, job, member, ahead)) run.hired.push_back(&helper);
  }
  work(job, 0);
  for (Helper* helper : run.hired) helper->settle();
  return true;
}

}  // namespace ortbridge::ort_ops
