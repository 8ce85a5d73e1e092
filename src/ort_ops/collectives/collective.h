// The five collectives: their attributes, checks and shapes. None reads a tensor's elements, so the
// same code serves memory on a GPU.
#pragma once

#include "kernels/core/operator.h"
#include "ort_ops/collectives/transport.h"

namespace ortbridge::collectives {

struct Operand {
  const void* data;  // Dense.
  ONNXTensorElementDataType type;
  kernels::Dims shape;
  int cuda_device = -1;
};

inline constexpr std::pair<Kind, const char*> kNames[] = {{Kind::all_reduce, "AllReduce"},
                                                          {Kind::all_gather, "AllGather"},
                                                          {Kind::reduce_scatter, "ReduceScatter"},
                                                          {Kind::all_to_all, "AllToAll"},
                                                          {Kind::broadcast, "Broadcast"}};

class Collective {
 public:
  using Allocate = std::function<void*(const kernels::Dims& shape)>;

  Collective(Kind kind, const kernels::AttributeReader& attributes);

  // `splits` is for AllToAll: the rows sent to each rank, then those received from each. Without
  // it, the elements are split evenly.
  void run(const Operand& input, std::span<const int64_t> splits, const Allocate& output) const;

 private:
  kernels::Dims plan_gather(const kernels::Dims& shape, int64_t ranks, Request& request) const;

  Settings settings_;
  std::optional<int64_t> group_size_;
  int64_t axis_;
};

}  // namespace ortbridge::collectives
