#include "kernels/core/caches.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace ortbridge::kernels {
namespace {

// Of level 2 or 3. 0 if the system does not say.
int64_t reported_bytes(int level) {
#ifdef __APPLE__
  // The cores of a cluster share their L2 cache, which is the last.
  int64_t bytes = 0;
  int32_t cores = 1;
  size_t size = sizeof(bytes);
  sysctlbyname("hw.perflevel0.l2cachesize", &bytes, &size, nullptr, 0);
  size = sizeof(cores);
  if (level == 2) sysctlbyname("hw.perflevel0.cpusperl2", &cores, &size, nullptr, 0);
  return bytes / cores;
#else
#ifdef _SC_LEVEL2_CACHE_SIZE
  const int64_t bytes = sysconf(level == 2 ? _SC_LEVEL2_CACHE_SIZE : _SC_LEVEL3_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  // On Arm only the kernel knows. Entries 0 and 1 are the two caches of level 1.
  int64_t kilobytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(level) + "/size") >>
      kilobytes;
  return kilobytes << 10;
#endif
}

int64_t bytes_of(int level, int64_t usual, int64_t least, int64_t most) {
  const int64_t bytes = reported_bytes(level);
  return std::clamp(bytes > 0 ? bytes : usual, least, most);
}

}  // namespace

int64_t level_2_bytes() {
  static const int64_t bytes = bytes_of(2, 1 << 20, 256 << 10, 2 << 20);
  return bytes;
}

int64_t last_level_bytes() {
  // Of a larger one, other cores and other guests take the rest.
  static const int64_t bytes = bytes_of(3, 16 << 20, 4 << 20, 16 << 20);
  return bytes;
}

}  // namespace ortbridge::kernels
