#include "kernel_harness.h"

#include <gtest/gtest.h>

#include <bit>
#include <future>
#include <new>
#include <random>

#include "kernels/core/simd.h"

namespace ortbridge::testing {
namespace {

using kernels::require;
using kernels::Tensor;

std::shared_ptr<void> allocate(size_t bytes, Memory memory) {
  static constexpr std::align_val_t kAlignment{64};
  if (bytes > memory.most_bytes) throw std::bad_alloc();
  void* data = ::operator new(bytes, kAlignment);
  std::memset(data, memory.fill, bytes);
  return {data, [](void* pointer) { ::operator delete(pointer, kAlignment); }};
}

Array uninitialized(DType dtype, const Dims& shape, Memory memory) {
  require(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
          "a tensor cannot have the shape ", shape);
  auto owner =
      allocate(Dims{shape.product(), static_cast<int64_t>(size_of(dtype))}.product(), memory);
  return {{owner.get(), dtype, shape, kernels::dense_strides(shape)}, owner};
}

std::multimap<std::string, Example> recorded;

void record(const std::string& name, Example example) {
  constexpr int64_t kMostElements = 4096;
  for (const auto& input : example.inputs) {
    if (input && input->numel() > kMostElements) return;
  }
  if (kernels::simd_target() == kernels::supported_simd_targets().front()) {
    recorded.emplace(name, std::move(example));
  }
}

class TestContext : public kernels::Context {
 public:
  TestContext(const Inputs& inputs, int outputs, bool in_place, Memory memory)
      : outputs_(outputs), memory_(memory) {
    for (const auto& input : inputs) inputs_.emplace_back(input);
    if (in_place && !inputs.empty()) target_ = inputs[0];
  }
  int output_count() const override { return static_cast<int>(outputs_.size()); }
  Tensor output(int i, DType dtype, const Dims& shape) override {
    require(i < output_count(), "output ", i, " is missing");
    return outputs_[i] = i == 0 && target_ ? *target_ : uninitialized(dtype, shape, memory_);
  }
  void* scratch_bytes(size_t bytes) override {
    return scratch_.emplace_back(allocate(bytes, memory_)).get();
  }
  void parallel_for(int64_t tasks, const std::function<void(int64_t, int)>& body) override {
#ifdef __SANITIZE_THREAD__
    std::vector<std::future<void>> team;
    for (int worker = 0; worker < std::min<int64_t>(tasks, workers()); ++worker) {
      team.push_back(std::async(std::launch::async, [&, worker] {
        for (int64_t task = worker; task < tasks; task += workers()) body(task, worker);
      }));
    }
    for (auto& member : team) member.get();
#else
    for (int64_t task = 0; task < tasks; ++task) body(task, static_cast<int>(task % workers()));
#endif
  }
  int workers() const override { return 3; }
  const std::vector<Array>& outputs() const { return outputs_; }

 private:
  std::vector<Array> outputs_;
  Memory memory_;
  std::optional<Array> target_;
  std::vector<std::shared_ptr<void>> scratch_;
};

}  // namespace

Array Array::empty(DType dtype, const Dims& shape) { return uninitialized(dtype, shape, {}); }

Array Array::random(const Dims& shape, unsigned seed) {
  Array array = empty(DType::float32, shape);
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::generate_n(array.as<float>(), array.numel(), [&] { return normal(generator); });
  return array;
}

Array cut_to_bfloat16(const Array& array) {
  int64_t count = array.numel() == 0 ? 0 : 1;
  for (int d = 0; count > 0 && d < array.rank(); ++d)
    count += (array.shape[d] - 1) * array.strides[d];
  Array halves = Array::empty(DType::bfloat16, {count});
  for (int64_t i = 0; i < count; ++i) {
    halves.as<uint16_t>()[i] = std::bit_cast<uint32_t>(array.as<float>()[i]) >> 16;
    array.as<float>()[i] = std::bit_cast<float>(uint32_t{halves.as<uint16_t>()[i]} << 16);
  }
  halves.shape = array.shape;
  halves.strides = array.strides;
  return halves;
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

template <class T>
std::optional<T> MapAttributes::find(const char* name) const {
  asked_[name] = T{};
  const auto found = map_.find(name);
  if (found == map_.end() || !std::holds_alternative<T>(found->second)) return std::nullopt;
  return std::get<T>(found->second);
}

std::optional<int64_t> MapAttributes::integer(IntegerName name) const {
  return find<int64_t>(name.c_str());
}

std::optional<float> MapAttributes::real(RealName name) const { return find<float>(name.c_str()); }

std::optional<std::string> MapAttributes::text(TextName name) const {
  return find<std::string>(name.c_str());
}

std::optional<std::vector<int64_t>> MapAttributes::integers(IntegersName name) const {
  return find<std::vector<int64_t>>(name.c_str());
}

std::vector<Array> run_kernel(const kernels::Operator& op, const MapAttributes& attributes,
                              const Inputs& inputs, int outputs, Memory memory) {
  TestContext context(inputs, outputs, op.in_place, memory);
  op.create(attributes)->run(context);
  return context.outputs();
}

const std::multimap<std::string, Example>& examples() { return recorded; }

std::vector<Array> run_kernel(const std::string& name, const AttributeMap& attributes,
                              const Inputs& inputs, int outputs) {
  for (const kernels::Operator& op : kernels::operators()) {
    if (name != op.name) continue;
    const MapAttributes reader(attributes);
    std::vector<Array> results = run_kernel(op, reader, inputs, outputs);
    const schema::Operator* declared = schema::find("ortbridge." + name);
    for (const auto& [asked, value] : reader.asked()) {
      const schema::Attribute* attribute = declared->attribute(asked);
      EXPECT_TRUE(attribute != nullptr && static_cast<size_t>(attribute->kind) == value.index())
          << name << " reads " << asked << ", which it does not declare so";
    }
    record(name, {attributes, inputs, outputs});
    return results;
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

void on_every_kernel(const std::function<void()>& check) {
  on_every_target(check);
  std::vector<Extension> taken;
  // The best go first, so that each of the others has its turn.
  for (int i = static_cast<int>(Extension::count) - 1; i > 0; --i) {
    const auto extension = static_cast<Extension>(i);
    if (!kernels::has_extension(extension)) continue;
    SCOPED_TRACE("without the extensions from " + std::to_string(i) + " on");
    kernels::set_extension(taken.emplace_back(extension), false);
    on_every_target(check);
  }
  for (const Extension extension : taken) kernels::set_extension(extension, true);
}

}  // namespace ortbridge::testing
