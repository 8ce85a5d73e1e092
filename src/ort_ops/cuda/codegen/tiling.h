// How a program's elements are dealt out to blocks, threads and vector lanes.
//
// A thread stays at one place of the *kept* axes, and walks along the others with its neighbours. A
// program that reduces walks along the reduced axes, and any other along all.
#pragma once

#include <optional>
#include <span>

#include "kernels/core/tensor.h"
#include "ort_ops/cuda/codegen/kernel_spec.h"

namespace ortbridge::cuda {

// An input, or a part of an output.
struct Operand : kernels::Tensor {
  // If set, there is no memory, and each element is this plus its offset.
  std::optional<int64_t> first_position;

  // Whether it starts where the widest load may.
  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
};

// How many threads a multiprocessor is meant to hold, where blocks are few and long.
inline constexpr int kThreadsEach = 1024;

struct Tiling {
  struct Axis {
    int64_t size;
    std::vector<int64_t> strides;  // One for each operand.
  };
  struct Access {
    // Whether it changes along the walk.
    bool varies = false;
    int64_t lane_stride = 0;
    // Whether all lanes are one aligned load or store.
    bool packed = false;
  };

  // Slowest first. The axis with the lanes is counted in vectors.
  std::vector<Axis> kept, walked;
  std::vector<Access> accesses;
  int lanes = 1;
  // If not 0, only so many lanes of the last vector of each walked row hold an element.
  int last_lanes = 0;
  // Whether the lanes, and neighbouring threads, lie along the kept axes.
  bool lanes_kept = false;
  int kept_threads = 1, walking_threads = 1;
  // How many vectors a thread has in flight.
  int unroll = 1;
  // Blocks along the kept axes, and how many share each walk.
  int64_t kept_blocks = 1, splits = 1;
  // Whether an offset may need more than 31 bits.
  bool wide = false;

  int64_t kept_count() const;
  int64_t walk_length() const;
  int threads() const { return kept_threads * walking_threads; }
  // False if each thread takes one step, and so keeps its elements in registers.
  bool loops() const;
};

// Each operand has the rank of `shape`.
Tiling tile(const KernelSpec& program, const kernels::Dims& shape,
            std::span<const Operand> operands, int multiprocessors);

// For the second kernel of a reduction that was split: it walks along the splits.
Tiling tile_splits(const Tiling& first);

}  // namespace ortbridge::cuda
