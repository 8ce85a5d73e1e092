#include "ort_ops/core/kernel_context.h"

#include <atomic>
#include <exception>

#include "kernels/core/task_shares.h"
#include "ort_ops/core/library.h"
#include "ort_ops/core/team.h"
#include "schema/view_table.h"

namespace ortbridge::ort_ops {

using kernels::Dims;
using kernels::require;
using kernels::Tensor;

namespace {

// A strided window of `buffer`, which is checked to lie inside it.
Tensor window(const Tensor& buffer, int64_t offset, const Dims& shape, const Dims& strides) {
  int64_t last = offset;
  bool inside = offset >= 0;
  for (int d = 0; d < shape.size(); ++d) {
    require(shape[d] >= 0, "a view's sizes must not be negative, but they are ", shape);
    int64_t reach = 0;
    inside = inside && strides[d] >= 0 &&
             !__builtin_mul_overflow(shape[d] - 1, strides[d], &reach) &&
             !__builtin_add_overflow(last, reach, &last);
  }
  if (shape.product() == 0) return {buffer.data, buffer.dtype, shape, dense_strides(shape)};
  require(inside && last < buffer.numel(), "a view of shape ", shape, ", strides ", strides,
          " and offset ", offset, " does not fit a buffer of shape ", buffer.shape);
  return {buffer.as<char>() + offset * size_of(buffer.dtype), buffer.dtype, shape, strides};
}

// Carries an exception across the C interface of a thread pool.
class ParallelJob {
 public:
  ParallelJob(const std::function<void(int64_t, int)>& body, int64_t tasks, int64_t team)
      : body_(body), shares_(tasks, team) {}

  static void work(void* self, size_t worker) {
    auto& job = *static_cast<ParallelJob*>(self);
    try {
      job.shares_.work(static_cast<int>(worker), job.body_);
    } catch (...) {
      job.shares_.cancel();
      if (!job.failed_.exchange(true)) job.error_ = std::current_exception();
    }
  }

  void throw_first_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const std::function<void(int64_t, int)>& body_;
  kernels::TaskShares shares_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

bool NodeAttributes::found(OrtStatus* status) const {
  if (status != nullptr) api_.ReleaseStatus(status);
  return status == nullptr;
}

std::optional<int64_t> NodeAttributes::integer(IntegerName name) const {
  int64_t value = 0;
  if (!found(api_.KernelInfoGetAttribute_int64(info_, name.c_str(), &value))) return std::nullopt;
  return value;
}

std::optional<float> NodeAttributes::real(RealName name) const {
  float value = 0;
  if (!found(api_.KernelInfoGetAttribute_float(info_, name.c_str(), &value))) return std::nullopt;
  return value;
}

std::optional<std::string> NodeAttributes::text(TextName name) const {
  size_t size = 0;
  if (!found(api_.KernelInfoGetAttribute_string(info_, name.c_str(), nullptr, &size)))
    return std::nullopt;
  std::string value(size, '\0');
  check(api_, api_.KernelInfoGetAttribute_string(info_, name.c_str(), value.data(), &size));
  value.pop_back();  // The size counts the terminator.
  return value;
}

std::optional<std::vector<int64_t>> NodeAttributes::integers(IntegersName name) const {
  size_t size = 0;
  if (!found(api_.KernelInfoGetAttributeArray_int64(info_, name.c_str(), nullptr, &size))) {
    return std::nullopt;
  }
  std::vector<int64_t> values(size);
  check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name.c_str(), values.data(), &size));
  return values;
}

KernelContext::KernelContext(const OrtApi& api, OrtKernelContext* context, OrtAllocator* allocator)
    : api_(api), context_(context), allocator_(allocator), workers_(team_size()) {}

KernelContext::~KernelContext() {
  for (void* block : scratch_) allocator_->Free(allocator_, block);
}

Tensor describe(const OrtApi& api, const OrtValue* value) {
  ONNXTensorElementDataType type{};
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  const void* data = nullptr;
  check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  const auto dtype = static_cast<DType>(type);
  require(size_of(dtype) != 0, "ONNX element type ", static_cast<int>(type), " is not supported");
  check(api, api.GetTensorData(value, &data));
  const Dims shape(std::span(sizes, rank));
  return {const_cast<void*>(data), dtype, shape, dense_strides(shape)};
}

Tensor KernelContext::buffer(size_t index) const {
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context_, index, &value));
  require(value != nullptr, "the node has no input ", index);
  return describe(api_, value);
}

void KernelContext::read_views(bool in_place) {
  in_place_ = in_place;
  const Tensor table = buffer(0);
  require(table.dtype == DType::int64 && table.rank() == 1,
          "the view table must be an int64 vector, not ", table.dtype, " ", table.shape);
  std::span<const int64_t> rest(table.as<int64_t>(), table.shape[0]);
  inputs_.reserve(std::min<size_t>(rest.size(), 8));
  for (size_t next_buffer = 1; !rest.empty();) {
    const int64_t rank = rest[0];
    rest = rest.subspan(1);
    if (rank == kAbsentOperand) {
      inputs_.emplace_back();
    } else if (rank == kWholeBuffer) {
      inputs_.emplace_back(buffer(next_buffer++));
    } else {
      require(rank >= 0 && rank <= kMaxRank && rest.size() > 2 * rank, "the view table is cut off");
      inputs_.emplace_back(window(buffer(next_buffer++), rest[0], Dims(rest.subspan(1, rank)),
                                  Dims(rest.subspan(1 + rank, rank))));
      rest = rest.subspan(1 + 2 * rank);
    }
  }
}

int KernelContext::output_count() const {
  size_t count = 0;
  check(api_, api_.KernelContext_GetOutputCount(context_, &count));
  return static_cast<int>(count);
}

Tensor KernelContext::output(int i, DType dtype, const Dims& shape) {
  require(i < output_count(), "the node has no output ", i);
  const bool is_written_input = in_place_ && i == 0;
  const Dims sizes = is_written_input ? buffer(1).shape : shape;
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, i, sizes.begin(), sizes.size(), &value));
  require(value != nullptr, "the node has no output ", i);
  Tensor result = describe(api_, value);
  require(result.dtype == dtype, "output ", i, " must be ", dtype, ", not ", result.dtype);
  if (!is_written_input) return result;
  require(result.numel() == 0 || result.data == buffer(1).data,
          "it writes in place, so its result cannot be an output of the model");
  return input(0);
}

void* KernelContext::scratch_bytes(size_t bytes) {
  constexpr size_t kAlignment = 64;
  scratch_.reserve(scratch_.size() + 1);
  size_t space = bytes + kAlignment;
  void* block = allocator_->Alloc(allocator_, space);
  if (block == nullptr) throw std::bad_alloc();
  scratch_.push_back(block);
  return std::align(kAlignment, bytes, block, space);
}

int KernelContext::workers() const { return workers_; }

void KernelContext::will_stream(const void* weight, int64_t bytes) {
  note_stream({reinterpret_cast<uintptr_t>(weight), static_cast<size_t>(bytes)});
}

void KernelContext::parallel_for(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  const int64_t team = std::min<int64_t>(tasks, workers());
  if (team <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  ParallelJob job(body, tasks, team);
  if (!run_on_team(ParallelJob::work, &job, team)) {
    check(api_, api_.KernelContext_ParallelFor(context_, ParallelJob::work, team, 0, &job));
  }
  job.throw_first_error();
}

}  // namespace ortbridge::ort_ops
