#include "kernel_harness.h"

#include <gtest/gtest.h>

#include <new>
#include <random>

#include "kernels/simd.h"

namespace ortbridge::testing {
namespace {

using kernels::require;
using kernels::Tensor;

std::shared_ptr<void> allocate(size_t bytes) {
  static constexpr std::align_val_t kAlignment{64};
  constexpr size_t kMostBytes = size_t{1} << 30;
  if (bytes > kMostBytes) throw std::bad_alloc();
  void* data = ::operator new(bytes, kAlignment);
  std::memset(data, 0xFF, bytes);
  return {data, [](void* pointer) { ::operator delete(pointer, kAlignment); }};
}

class TestAttributes : public kernels::Attributes {
 public:
  explicit TestAttributes(const AttributeMap& map) : map_(map) {}
  std::optional<int64_t> integer(const char* name) const override { return find<int64_t>(name); }
  std::optional<float> real(const char* name) const override { return find<float>(name); }
  std::optional<std::string> text(const char* name) const override {
    return find<std::string>(name);
  }
  std::optional<std::vector<int64_t>> integers(const char* name) const override {
    return find<std::vector<int64_t>>(name);
  }

 private:
  template <class T>
  std::optional<T> find(const char* name) const {
    const auto found = map_.find(name);
    if (found == map_.end() || !std::holds_alternative<T>(found->second)) return std::nullopt;
    return std::get<T>(found->second);
  }
  const AttributeMap& map_;
};

class TestContext : public kernels::Context {
 public:
  TestContext(const Inputs& inputs, int outputs, bool in_place) : outputs_(outputs) {
    for (const auto& input : inputs) inputs_.emplace_back(input);
    if (in_place && !inputs.empty()) target_ = inputs[0];
  }
  int output_count() const override { return static_cast<int>(outputs_.size()); }
  Tensor output(int i, DType dtype, const Dims& shape) override {
    require(i < output_count(), "output ", i, " is missing");
    return outputs_[i] = i == 0 && target_ ? *target_ : Array::empty(dtype, shape);
  }
  void* scratch_bytes(size_t bytes) override {
    return scratch_.emplace_back(allocate(bytes)).get();
  }
  void parallel_for(int64_t tasks, const std::function<void(int64_t, int)>& body) override {
    for (int64_t task = 0; task < tasks; ++task) body(task, static_cast<int>(task % workers()));
  }
  int workers() const override { return 3; }
  const std::vector<Array>& outputs() const { return outputs_; }

 private:
  std::vector<Array> outputs_;
  std::optional<Array> target_;
  std::vector<std::shared_ptr<void>> scratch_;
};

}  // namespace

Array Array::empty(DType dtype, const Dims& shape) {
  auto owner = allocate(Dims{shape.product(), static_cast<int64_t>(size_of(dtype))}.product());
  return {{owner.get(), dtype, shape, kernels::dense_strides(shape)}, owner};
}

Array Array::random(const Dims& shape, unsigned seed) {
  Array array = empty(DType::float32, shape);
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::generate_n(array.as<float>(), array.numel(), [&] { return normal(generator); });
  return array;
}

Array Array::permuted(const Dims& order) const {
  Array view = *this;
  for (int d = 0; d < rank(); ++d) {
    view.shape[d] = shape[static_cast<int>(order[d])];
    view.strides[d] = strides[static_cast<int>(order[d])];
  }
  return view;
}

Array Array::narrowed(int axis, int64_t start, int64_t length) const {
  Array view = *this;
  view.shape[axis] = length;
  view.data = as<char>() + start * strides[axis] * size_of(dtype);
  return view;
}

std::vector<Array> run_kernel(const std::string& name, const AttributeMap& attributes,
                              const Inputs& inputs, int outputs) {
  for (const kernels::Operator& op : kernels::operators()) {
    if (name != op.name) continue;
    TestContext context(inputs, outputs, op.in_place);
    op.create(TestAttributes(attributes))->run(context);
    return context.outputs();
  }
  throw std::logic_error("no operator is named " + name);
}

void on_every_target(const std::function<void()>& check) {
  for (kernels::Simd target : kernels::supported_simd_targets()) {
    SCOPED_TRACE(std::string(name_of(target)));
    kernels::set_simd_target(target);
    check();
  }
}

}  // namespace ortbridge::testing
