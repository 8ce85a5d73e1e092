// Small blocks come from malloc. Large ones are cut, by best fit, from mappings that we keep, since
// the page faults of a fresh mapping cost more than most operators that would fill it.
#include "runtime/arena.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace ortbridge::runtime::arena {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kAlignment = 64;
constexpr size_t kLargestSmall = size_t{16} << 10;
constexpr size_t kPage = size_t{2} << 20;
// Pages cost nothing until they are touched, and in a wide region more free blocks merge.
constexpr size_t kRegion = size_t{1} << 30;
constexpr auto kIdle = std::chrono::seconds(10);
constexpr Clock::time_point kNotResident = Clock::time_point::max();

// Stands right before each block.
struct Header {
  size_t bytes;
  void* from_malloc;
};

constexpr size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

[[noreturn]] void refuse(size_t bytes) {
  throw std::runtime_error("out of memory: the system refused " + std::to_string(bytes) + " bytes");
}

struct Unmap {
  size_t bytes;
  void operator()(char* mapping) const { munmap(mapping, bytes); }
};

struct Region {
  std::unique_ptr<char, Unmap> mapping;
  size_t bytes;
  std::vector<Clock::time_point> last_used;  // One for each page.
};

class Pool {
 public:
  Pool() {
    // A child must not inherit the lock from a thread that does not exist there.
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] { instance().mutex_.unlock(); });
  }

  // Tensors may be freed while the process exits, so this is never destroyed.
  static Pool& instance() {
    static auto& pool = *new Pool;
    return pool;
  }

  char* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    auto fit = by_size_.lower_bound({bytes, nullptr});
    if (fit == by_size_.end()) {
      grow(bytes);
      fit = by_size_.lower_bound({bytes, nullptr});
    }
    const auto [size, start] = *fit;
    remove_free(start, size);
    if (size > bytes) add_free(start + bytes, size - bytes);
    return start;
  }

  void give(char* start, size_t bytes) {
    const auto now = Clock::now();
    const std::scoped_lock lock(mutex_);
    auto& [base, region] = region_of(start);
    std::fill(region.last_used.begin() + (start - base) / kPage,
              region.last_used.begin() + round_up(start + bytes - base, kPage) / kPage, now);
    // Regions never touch, so a neighbour is always in the same one.
    if (const auto next = by_address_.find(start + bytes); next != by_address_.end()) {
      bytes += next->second;
      remove_free(next->first, next->second);
    }
    if (auto before = by_address_.lower_bound(start); before != by_address_.begin()) {
      if (const auto [at, size] = *--before; at + size == start) {
        remove_free(at, size);
        start = at;
        bytes += size;
      }
    }
    add_free(start, bytes);
    if (now > next_sweep_) {
      next_sweep_ = now + kIdle;
      drop_pages_unused_since(now - kIdle);
    }
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    drop_empty_regions();
    drop_pages_unused_since(Clock::now());
  }

 private:
  std::pair<char* const, Region>& region_of(char* address) {
    return *std::prev(regions_.upper_bound(address));
  }

  void add_free(char* start, size_t bytes) {
    by_address_.emplace(start, bytes);
    by_size_.emplace(bytes, start);
  }

  void remove_free(char* start, size_t bytes) {
    by_address_.erase(start);
    by_size_.erase({bytes, start});
  }

  void grow(size_t bytes) {
    drop_empty_regions();  // They have all proved too small.
    const size_t least = round_up(bytes, kPage);
    if (!map_region(std::max(least, kRegion)) && !map_region(least)) refuse(bytes);
  }

  bool map_region(size_t bytes) {
    // The spare page lets the region start on a huge page, and keeps it apart from the next.
    const size_t mapped = bytes + kPage;
    void* raw = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED) return false;
    std::unique_ptr<char, Unmap> mapping(static_cast<char*>(raw), Unmap{mapped});
    char* base = mapping.get() + (-reinterpret_cast<uintptr_t>(raw) & (kPage - 1));
#ifdef MADV_HUGEPAGE
    madvise(base, bytes, MADV_HUGEPAGE);
#endif
    regions_.emplace(base,
                     Region{std::move(mapping), bytes, std::vector(bytes / kPage, kNotResident)});
    add_free(base, bytes);
    return true;
  }

  void drop_empty_regions() {
    std::erase_if(regions_, [&](const auto& entry) {
      const bool empty = by_size_.contains({entry.second.bytes, entry.first});
      if (empty) remove_free(entry.first, entry.second.bytes);
      return empty;
    });
  }

  void drop_pages_unused_since(Clock::time_point moment) {
    for (const auto& [start, bytes] : by_address_) {
      auto& [base, region] = region_of(start);
      const size_t end = (start + bytes - base) / kPage;
      for (size_t page = round_up(start - base, kPage) / kPage; page < end; ++page) {
        if (region.last_used[page] > moment) continue;
        madvise(base + page * kPage, kPage, MADV_DONTNEED);
        region.last_used[page] = kNotResident;
      }
    }
  }

  std::mutex mutex_;
  std::map<char*, Region> regions_;
  std::map<char*, size_t> by_address_;
  std::set<std::pair<size_t, char*>> by_size_;
  Clock::time_point next_sweep_;
};

std::atomic<size_t> in_use = 0;

size_t footprint(size_t bytes) { return kAlignment + round_up(bytes, kAlignment); }

}  // namespace

void* allocate(size_t bytes) {
  if (bytes > PTRDIFF_MAX / 2) refuse(bytes);
  Header header{bytes, nullptr};
  char* block = nullptr;
  if (bytes <= kLargestSmall) {
    header.from_malloc = std::malloc(sizeof(Header) + kAlignment + bytes);
    if (header.from_malloc == nullptr) refuse(bytes);
    block = static_cast<char*>(header.from_malloc) + sizeof(Header);
    block += -reinterpret_cast<uintptr_t>(block) & (kAlignment - 1);
  } else {
    block = Pool::instance().take(footprint(bytes)) + kAlignment;
  }
  reinterpret_cast<Header*>(block)[-1] = header;
  in_use.fetch_add(bytes, std::memory_order_relaxed);
  return block;
}

void release(void* block) noexcept {
  if (block == nullptr) return;
  const Header header = static_cast<Header*>(block)[-1];
  in_use.fetch_sub(header.bytes, std::memory_order_relaxed);
  if (header.from_malloc != nullptr) {
    std::free(header.from_malloc);
  } else {
    Pool::instance().give(static_cast<char*>(block) - kAlignment, footprint(header.bytes));
  }
}

std::shared_ptr<void> allocate_shared(size_t bytes) { return {allocate(bytes), release}; }

void trim() noexcept { Pool::instance().trim(); }

size_t bytes_in_use() { return in_use; }

}  // namespace ortbridge::runtime::arena
