#include "ort_ops/cuda/launcher.h"

#include "ort_ops/cuda/codegen/source.h"
#include "ort_ops/cuda/driver.h"

namespace ortbridge::cuda {

struct Launcher::Step {
  Function function;
  int64_t blocks;
  int threads;
  std::vector<int64_t> numbers;
  // The room that a split reduction needs.
  int64_t state_bytes = 0;
};

std::shared_ptr<Launcher> Launcher::of(const std::string& program,
                                       const AttributeReader& attributes) {
  return of(program, sizes_vary(attributes), attributes.text("message").value_or(""));
}

// They are kept, like the kernels that they have compiled.
std::shared_ptr<Launcher> Launcher::of(const std::string& program, bool sizes_vary,
                                       const std::string& message) {
  using Key = std::tuple<std::string, bool, std::string>;
  static std::mutex mutex;
  static auto& known = *new std::map<Key, std::shared_ptr<Launcher>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Launcher>& launcher = known[{program, sizes_vary, message}];
  if (!launcher) launcher = std::make_shared<Launcher>(KernelSpec(program, message), sizes_vary);
  return launcher;
}

bool Launcher::sizes_vary(const AttributeReader& attributes) {
  return attributes.integer("sizes_vary").value_or(0) != 0;
}

Launcher::Launcher(KernelSpec program, bool sizes_vary)
    : program_(std::move(program)), sizes_vary_(sizes_vary) {}

std::shared_ptr<const Launcher::Steps> Launcher::steps_for(int device, const Dims& shape,
                                                           std::span<const Operand> operands) {
  // All that a tiling or a kernel's text depends on.
  std::vector<int64_t> layout;
  layout.reserve((shape.size() + 1) * (operands.size() + 1));
  layout.push_back(device);
  layout.insert(layout.end(), shape.begin(), shape.end());
  for (const Operand& operand : operands) {
    layout.insert(layout.end(), operand.strides.begin(), operand.strides.end());
    layout.push_back(operand.first_position    ? -2 - (*operand.first_position != 0)
                     : operand.data == nullptr ? -1
                                               : std::bit_cast<int64_t>(operand.data) % 16);
  }
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = by_layout_.find(layout); found != by_layout_.end()) return found->second;
  }

  const auto steps = std::make_shared<Steps>();
  const auto add = [&](const Tiling& tiling, Role role) {
    const int64_t blocks = tiling.kept_blocks * tiling.splits;
    if (blocks == 0) return;
    KernelSource source = write_kernel(program_, tiling, operands, role, sizes_vary_);
    steps->push_back({Function(device, source.name, source.text), blocks, tiling.threads(),
                      std::move(source.numbers)});
  };
  const Tiling tiling = tile(program_, shape, operands, multiprocessor_count(device));
  if (program_.reduces() && tiling.splits > 1) {
    const Tiling second = tile_splits(tiling);
    add(tiling, Role::split);
    add(second, Role::finish);
    steps->front().state_bytes = kAccumulatorBytes * tiling.splits * second.kept_count() *
                                 std::ranges::count_if(program_.terms, &KernelSpec::Term::reduces);
  } else {
    add(tiling, Role::whole);
  }
  constexpr size_t kMostLayouts = 1024;
  const std::scoped_lock lock(mutex_);
  if (by_layout_.size() == kMostLayouts) by_layout_.clear();
  return by_layout_[layout] = steps;
}

void Launcher::launch(Context& context, const Dims& shape, std::span<const Operand> operands) {
  const auto steps = steps_for(context.card(), shape, operands);
  std::vector<int64_t> values;
  for (const Operand& operand : operands) {
    values.push_back(operand.first_position.value_or(std::bit_cast<int64_t>(operand.data)));
  }
  values.push_back(0);
  for (const Step& step : *steps) {
    if (step.state_bytes != 0) {
      values.back() =
          std::bit_cast<int64_t>(context.scratch(DType::uint8, {step.state_bytes}).data);
    }
    std::vector<void*> parameters;
    parameters.reserve(values.size() + step.numbers.size());
    for (int64_t& value : values) parameters.push_back(&value);
    for (const int64_t& number : step.numbers) parameters.push_back(const_cast<int64_t*>(&number));
    step.function.launch(step.blocks, step.threads, context.run().stream, parameters);
  }
}

void copy(Context& context, const Operand& from, const Tensor& to, bool sizes_vary) {
  const Operand operands[] = {broadcast(from, to.shape), {to}};
  Launcher::of("input " + std::string(name_of(to.dtype)) + "; output %0", sizes_vary)
      ->launch(context, to.shape, operands);
}

}  // namespace ortbridge::cuda
