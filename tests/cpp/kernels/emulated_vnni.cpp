#include "emulated_vnni.h"

#include <ucontext.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "kernels/core/simd.h"

namespace ortbridge::testing {
namespace {

std::atomic<int64_t> carried_out;

#ifdef __x86_64__
// vpdpbusd on three 256-bit registers is C4 [RXB.00010] [0.vvvv.1.01] 50 [11.reg.rm].
void carry_out(int, siginfo_t*, void* saved) {
  mcontext_t& context = static_cast<ucontext_t*>(saved)->uc_mcontext;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* code = reinterpret_cast<const uint8_t*>(context.gregs[REG_RIP]);
  if (code[0] != 0xC4 || (code[2] & 0x87) != 0x05 || code[3] != 0x50 || code[4] < 0xC0)
    std::abort();
  const int sums = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8);
  const int unsigned_bytes = ~code[2] >> 3 & 15;
  const int signed_bytes = (code[4] & 7) | (~code[1] >> 2 & 8);
  // XSAVE keeps the registers' lower and upper halves apart.
  auto* state = reinterpret_cast<uint8_t*>(context.fpregs);
  for (uint8_t* halves : {state + 160, state + 576}) {
    for (int lane = 0; lane < 16; lane += 4) {
      uint32_t sum = 0;
      std::memcpy(&sum, halves + 16 * sums + lane, sizeof(sum));
      for (int i = lane; i < lane + 4; ++i)
        sum += halves[16 * unsigned_bytes + i] * static_cast<int8_t>(halves[16 * signed_bytes + i]);
      std::memcpy(halves + 16 * sums + lane, &sum, sizeof(sum));
    }
  }
  context.gregs[REG_RIP] += 5;
  ++carried_out;
}
#endif

}  // namespace

EmulatedVnni::EmulatedVnni() {
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
  is_on_ =
      kernels::supported_simd_targets().size() > 1 && !kernels::has_extension(Extension::avx_vnni);
  if (!is_on_) return;
  struct sigaction action{};
  action.sa_sigaction = carry_out;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  kernels::set_extension(Extension::avx_vnni, true);
#endif
}

EmulatedVnni::~EmulatedVnni() {
  if (!is_on_) return;
  kernels::set_extension(Extension::avx_vnni, false);
  std::signal(SIGILL, SIG_DFL);
}

int64_t EmulatedVnni::count() { return carried_out; }

}  // namespace ortbridge::testing
