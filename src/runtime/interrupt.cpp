#include "runtime/interrupt.h"

#include <pthread.h>

#include <atomic>
#include <csignal>

#include "runtime/engine.h"

namespace ortbridge::runtime {
namespace {

std::atomic<OrtRunOptions*> options = nullptr;
pthread_t main_thread;
void (*next_handler)(int) = nullptr;

void on_interrupt(int number) {
  // This only sets a flag, and cannot fail.
  [[maybe_unused]] const OrtStatus* status = api().RunOptionsSetTerminate(options);
  next_handler(number);
}

}  // namespace

void end_runs_on_interrupt() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (options != nullptr || (action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN) {
    return;
  }
  main_thread = pthread_self();
  auto made = create(api().CreateRunOptions, api().ReleaseRunOptions);
  check(api().RunOptionsSetRunLogSeverityLevel(made.get(), ORT_LOGGING_LEVEL_FATAL));
  options = made.release();
  next_handler = action.sa_handler;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

const OrtRunOptions* interruptible_run() {
  if (options == nullptr || pthread_equal(pthread_self(), main_thread) == 0) return nullptr;
  check(api().RunOptionsUnsetTerminate(options));
  return options;
}

}  // namespace ortbridge::runtime
