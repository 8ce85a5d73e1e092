// Presents every kernel to ONNX Runtime as an operator with variadic inputs and outputs.
#include "ort_ops/core/library.h"

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "kernels/core/simd.h"
#include "ort_ops/collectives/contrib_operators.h"
#include "ort_ops/core/kernel_context.h"
#include "ort_ops/core/progress.h"
#include "ort_ops/core/status.h"
#include "ort_ops/core/variadic_op.h"
#include "schema/view_table.h"

namespace ortbridge::ort_ops {
namespace {

std::atomic<int> workers = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));

struct Instance {
  const OrtApi& api;
  const char* name;
  std::unique_ptr<kernels::Kernel> kernel;
  std::shared_ptr<OrtAllocator> allocator;
  bool in_place;
  int progress;
};

struct CustomOp : VariadicOp {
  kernels::Operator definition;

  static const kernels::Operator& of(const OrtCustomOp* op) {
    return static_cast<const CustomOp*>(op)->definition;
  }

  static OrtStatus* create(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                           void** instance) {
    return as_status(*api, of(op).name, [&] {
      OrtAllocator* allocator = nullptr;
      check(*api, api->KernelInfoGetAllocator(info, OrtMemTypeDefault, &allocator));
      const std::shared_ptr<OrtAllocator> owner(allocator, api->ReleaseAllocator);
      const NodeAttributes attributes(*api, info);
      const auto progress = static_cast<int>(attributes.integer("progress").value_or(0));
      *instance = new Instance{*api,  of(op).name,     of(op).create(attributes),
                               owner, of(op).in_place, progress};
    });
  }

  static OrtStatus* compute(void* state, OrtKernelContext* call) noexcept {
    const auto& instance = *static_cast<const Instance*>(state);
    return as_status(instance.api, instance.name, [&] {
      KernelContext context(instance.api, call, instance.allocator.get());
      context.read_views(instance.in_place);
      instance.kernel->run(context);
      if (instance.progress > 0) ProgressListener::tell(instance.progress);
    });
  }

  explicit CustomOp(const kernels::Operator& op) : VariadicOp(op.in_place), definition(op) {
    GetName = [](const OrtCustomOp* self) { return of(self).name; };
    GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
    CreateKernelV2 = create;
    KernelComputeV2 = compute;
    KernelDestroy = [](void* state) { delete static_cast<Instance*>(state); };
  }
};

struct Domains {
  OrtCustomOpDomain* ours = nullptr;
  OrtCustomOpDomain* contrib = nullptr;
};

// A process may hold two copies of ONNX Runtime: ours, and the one inside its Python module. Each
// gets its own domains. Sessions point into these until the process ends, so none is ever freed.
Domains domains_for(const OrtApi& api) {
  static std::mutex mutex;
  static auto& domains = *new std::map<const OrtApi*, Domains>;
  static auto& ops = *new std::deque<CustomOp>;
  const std::scoped_lock lock(mutex);
  auto& [ours, contrib] = domains[&api];
  if (ours == nullptr) {
    check(api, api.CreateCustomOpDomain(kDomain, &ours));
    for (const kernels::Operator& op : kernels::operators()) {
      check(api, api.CustomOpDomain_Add(ours, &ops.emplace_back(op)));
    }
    check(api, api.CreateCustomOpDomain("com.microsoft", &contrib));
    for (const OrtCustomOp* op : collectives::contrib_operators()) {
      check(api, api.CustomOpDomain_Add(contrib, op));
    }
  }
  return {ours, contrib};
}

}  // namespace

OrtCustomOpDomain* contrib_collectives(const OrtApi& api) { return domains_for(api).contrib; }

int worker_count() { return workers; }

void set_worker_count(int count) { workers = count; }

const char* simd_target_name() { return name_of(kernels::simd_target()).data(); }

}  // namespace ortbridge::ort_ops

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace ortbridge::ort_ops;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "ortbridge needs ONNX Runtime 1.24 or later");
  }
  return as_status(*api, "ortbridge",
                   [&] { check(*api, api->AddCustomOpDomain(options, domains_for(*api).ours)); });
}
