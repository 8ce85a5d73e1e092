#include "runtime/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <future>
#include <random>
#include <span>

namespace ortbridge::runtime::arena {
namespace {

// Whether each block still held its owner's mark when it was released.
bool churn(unsigned seed) {
  struct Block {
    std::shared_ptr<void> owner;
    std::span<unsigned> words;
  };
  std::mt19937 generator(seed);
  std::array<Block, 8> held;
  bool intact = true;
  for (int step = 0; step < 300; ++step) {
    Block& block = held[generator() % held.size()];
    intact &= std::ranges::all_of(block.words, [&](unsigned word) { return word == seed; });
    const size_t count = generator() % (size_t{2} << generator() % 16);
    block.owner = allocate_shared(count * sizeof(unsigned));
    block.words = {static_cast<unsigned*>(block.owner.get()), count};
    std::ranges::fill(block.words, seed);
    if (step % 100 == 0) trim();
  }
  return intact;
}

TEST(Arena, ThreadsNeverShareABlockOrLoseOneToATrim) {
  std::array<std::future<bool>, 4> threads;
  for (unsigned i = 0; i < threads.size(); ++i) {
    threads[i] = std::async(std::launch::async, churn, i + 1);
  }
  for (auto& thread : threads) EXPECT_TRUE(thread.get());
  EXPECT_EQ(bytes_in_use(), 0);
}

}  // namespace
}  // namespace ortbridge::runtime::arena
