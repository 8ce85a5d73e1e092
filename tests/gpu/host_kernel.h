// Makes a program for the host of one generated kernel: KERNEL, in the file SOURCE. Each thread of
// a block is a coroutine that runs until the next barrier. It includes little, as each test builds
// many.
#include <ucontext.h>

#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy
#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __fdividef(x, y) ((x) / (y))

// clang-format off
#define ONE(name) extern "C" float name##f(float); extern "C" double name(double);
#define TWO(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(fabs) ONE(sqrt) TWO(fmod) TWO(pow)
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
// clang-format on

namespace host {
constexpr int kMostThreads = 1024;
static const char* failure;
static void** parameters;
static ucontext_t scheduler, threads[kMostThreads];
static bool finished;
}  // namespace host

static struct {
  unsigned x;
} threadIdx, blockIdx;

static void __assertfail(const char* message, const char*, unsigned, const char*, unsigned long) {
  host::failure = message;
}

static void __syncthreads() { swapcontext(&host::threads[threadIdx.x], &host::scheduler); }

// Two sets of words take turns, so that one barrier is enough.
static unsigned __shfl_xor_sync(unsigned, unsigned word, int mask) {
  static unsigned words[2][host::kMostThreads];
  static bool turns[host::kMostThreads];
  const bool turn = turns[threadIdx.x] ^= true;
  words[turn][threadIdx.x] = word;
  __syncthreads();
  return words[turn][threadIdx.x ^ mask];
}

#include SOURCE

namespace host {

template <class... Given>
static void call(void (*)(), void**, Given... given) {
  KERNEL(given...);
}

template <class Next, class... Rest, class... Given>
static void call(void (*)(Next, Rest...), void** rest, Given... given) {
  call(static_cast<void (*)(Rest...)>(nullptr), rest + 1, given..., *static_cast<Next*>(*rest));
}

static void thread() {
  call(KERNEL, parameters);
  finished = true;
}

// All threads pass the same barriers, so they finish in the same round.
static void run_block(unsigned count) {
  static char stacks[kMostThreads][1 << 16];
  for (unsigned t = 0; t < count; ++t) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {stacks[t], 0, sizeof(stacks[t])};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], thread, 0);
  }
  for (finished = false; !finished;) {
    for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) {
      swapcontext(&scheduler, &threads[threadIdx.x]);
    }
  }
}

}  // namespace host

// Gives the message of an assertion that failed.
extern "C" const char* run_on_host(unsigned blocks, unsigned threads, void** parameters) {
  host::failure = nullptr;
  host::parameters = parameters;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (THREADS_MEET) host::run_block(threads);
    for (threadIdx.x = 0; !THREADS_MEET && threadIdx.x < threads; ++threadIdx.x) host::thread();
  }
  return host::failure;
}
