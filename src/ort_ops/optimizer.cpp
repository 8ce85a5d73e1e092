#include "ort_ops/optimizer.h"

#include "kernels/core/task_shares.h"
#include "ort_ops/core/openmp.h"

namespace ortbridge::ort_ops {
namespace {

kernels::TaskRunner runner_on(const OpenMpThreads& threads) {
  return [&threads](int64_t tasks, const std::function<void(int64_t)>& body) {
    const int64_t team = std::max<int64_t>(1, std::min<int64_t>(tasks, threads.count));
    struct Job {
      kernels::TaskShares shares;
      std::function<void(int64_t, int)> body;
    } job{{tasks, team}, [&](int64_t task, int) { body(task); }};
    const auto work = [](void* self, size_t member) {
      auto& [shares, each] = *static_cast<Job*>(self);
      shares.work(static_cast<int>(member), each);
    };
    static const OpenMp kRuntime = OpenMp::of(threads.library.c_str());
    if (team == 1 || kRuntime.parallel == nullptr) {
      work(&job, 0);
    } else {
      kRuntime.run(work, &job, team);
    }
  };
}

}  // namespace

void adam_step(const kernels::AdamSettings& settings, std::span<const kernels::AdamTensors> tensors,
               const OpenMpThreads& threads) {
  kernels::adam_step(settings, tensors, runner_on(threads));
}

double sum_of_squares(std::span<const std::span<const float>> tensors,
                      const OpenMpThreads& threads) {
  return kernels::sum_of_squares(tensors, runner_on(threads));
}

}  // namespace ortbridge::ort_ops
