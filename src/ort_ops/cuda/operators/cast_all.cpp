// CastAll(tensors...) {to}: casts many dense tensors of one dtype in one launch.
#include <mutex>

#include "ort_ops/cuda/codegen/source.h"
#include "ort_ops/cuda/driver.h"
#include "ort_ops/cuda/operator.h"
#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {
namespace {

constexpr int kThreads = 256, kElementsEach = 8;

// The kernel declares the same.
struct Jobs {
  const void* from[kMostCasts];
  void* to[kMostCasts];
  int64_t count[kMostCasts];
  // The first block that is past each job.
  uint32_t end[kMostCasts];
};

constexpr const char* kSource = R"(
struct Jobs { const From* from[N]; To* to[N]; int64 count[N]; unsigned end[N]; };
extern "C" __global__ void __launch_bounds__(T) ortbridge_cast_all(const Jobs jobs) {
  int job = 0;
  for (int last = N - 1; job < last;) {
    const int middle = (job + last) / 2;
    if (blockIdx.x < jobs.end[middle]) last = middle; else job = middle + 1;
  }
  const int64 block = blockIdx.x - (job > 0 ? jobs.end[job - 1] : 0);
  const int64 first = (block * T + threadIdx.x) * V, left = jobs.count[job] - first;
  const From* from = jobs.from[job] + first;
  To* to = jobs.to[job] + first;
  if (left >= V && uint64(from) % 16 == 0) {
    From given[V];
    load(given, from);
    Pack<To, V> pack;
    UPTO(l, V) pack.at[l] = cast<To>(given[l]);
    store(to, pack);
  } else {
    for (int l = 0; l < V && l < left; ++l) to[l] = cast<To>(from[l]);
  }
}
)";

class CastAll : public Kernel {
 public:
  explicit CastAll(const AttributeReader& attributes)
      : to_(static_cast<DType>(attributes.integer("to").value())) {}

  void run(Context& context) const override {
    const std::vector<Operand>& inputs = context.inputs();
    Jobs jobs{};
    int64_t blocks = 0;
    for (int i = 0; i < kMostCasts; ++i) {
      if (i < inputs.size()) {
        require(inputs[i].is_dense() && !inputs[i].first_position, "input ", i, " is not dense");
        jobs.from[i] = inputs[i].data;
        jobs.to[i] = context.output(i, to_, inputs[i].shape).data;
        jobs.count[i] = inputs[i].numel();
        blocks += (jobs.count[i] + kThreads * kElementsEach - 1) / (kThreads * kElementsEach);
      }
      jobs.end[i] = blocks;
    }
    std::call_once(compiled_, [&] {
      const std::string heading =
          "typedef " + type_name(inputs[0].dtype) + " From; typedef " + type_name(to_) +
          " To; constexpr int N = " + std::to_string(kMostCasts) +
          ", T = " + std::to_string(kThreads) + ", V = " + std::to_string(kElementsEach) + ";";
      function_ = {context.card(), "ortbridge_cast_all", heading + kSource};
    });
    void* parameters[] = {&jobs};
    function_.launch(blocks, kThreads, context.run().stream, parameters);
  }

 private:
  DType to_;
  mutable std::once_flag compiled_;
  mutable Function function_;
};

const Register<CastAll> kCastAll("CastAll");

}  // namespace
}  // namespace ortbridge::cuda
