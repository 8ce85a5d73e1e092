// Pointwise(inputs...) {program}: runs a program of program.h over its broadcast inputs.
#include "kernels/core/loop_nest.h"
#include "kernels/core/operator.h"
#include "kernels/elementwise/program.h"

namespace ortbridge::kernels::pointwise {
namespace {

std::string program_text(const AttributeReader& attributes) {
  const auto text = attributes.text("program");
  require(text.has_value(), "the attribute \"program\" is missing");
  return *text;
}

// A short last axis makes short runs, unless every operand continues into the axis before it. If
// only small ones do not, such as the means of groups of channels, this gives copies that do.
// Otherwise it gives nothing.
std::vector<Tensor> with_longer_runs(Context& context, const Dims& shape) {
  constexpr int64_t kShort = 64, kLeastElements = 8192, kSmallShare = 16;
  if (shape.size() < 3 || shape[-1] >= kShort || shape.product() < kLeastElements) return {};
  std::vector<Tensor> inputs;
  std::vector<int> stopping;
  for (int i = 0; i < context.input_count(); ++i) {
    Tensor& input = inputs.emplace_back(context.input(i).broadcast_to(shape));
    if (shape[-1] == 1 || shape[-2] == 1 || input.strides[-2] == input.strides[-1] * shape[-1]) {
      continue;
    }
    for (int d = 0; d + 2 < shape.size(); ++d) {
      if (input.strides[d] == 0) input.shape[d] = 1;
    }
    if (input.numel() > shape.product() / kSmallShare) return {};
    stopping.push_back(i);
  }
  for (const int i : stopping) inputs[i] = context.dense(inputs[i]);
  return inputs;
}

class Pointwise : public Kernel {
 public:
  explicit Pointwise(const AttributeReader& attributes) : program_(program_text(attributes)) {}

  void run(Context& context) const override {
    const Dims shape = broadcast_shape(context);
    LoopNest loops(shape);
    const std::vector<Tensor> copies = with_longer_runs(context, shape);
    for (int i = 0; i < context.input_count(); ++i) {
      loops.add(copies.empty() ? context.input(i) : copies[i]);
    }
    for (const Program::RandomStep& random : program_.random_steps())
      loops.add(positions(context, random, shape));
    int index = 0;
    for (const Program::Output& output : program_.outputs()) {
      if (output.parts == 1) {
        loops.add(context.output(index++, output.dtype, shape));
      } else {
        add_parts(context, index++, output, shape, loops);
      }
    }
    require(index == context.output_count(), "the program has ", index, " outputs, not ",
            context.output_count());
    loops.run(context, program_.cost(),
              [this](int64_t rows, int64_t columns, std::span<const Rectangle> windows) {
                program_.run(rows, columns, windows);
              });
  }

 private:
  // LoopNest refuses the inputs that do not fit it.
  Dims broadcast_shape(const Context& context) const {
    const std::vector<DType>& dtypes = program_.inputs();
    require(context.input_count() == dtypes.size(), "the program has ", dtypes.size(),
            " inputs, not ", context.input_count());
    Dims shape;
    for (int i = 0; i < context.input_count(); ++i) {
      while (shape.size() < context.input(i, dtypes[i]).rank()) shape.push_back(1);
    }
    for (int i = 0; i < context.input_count(); ++i) {
      const Dims& sizes = context.input(i).shape;
      for (int d = -sizes.size(); d < 0; ++d) {
        if (sizes[d] != 1) shape[d] = sizes[d];
      }
    }
    return shape;
  }

  static Tensor positions(const Context& context, const Program::RandomStep& random,
                          const Dims& shape) {
    const Tensor& seed = context.input(random.seed);
    for (int d = 0; d < seed.rank() && seed.numel() > 0; ++d) {
      require(seed.shape[d] == 1 || seed.strides[d] == 0, "a seed must be one number, not ",
              seed.shape);
    }
    Dims sizes;
    for (int axis : random.axes) {
      require(axis < shape.size(), "axis ", axis, " is out of range for shape ", shape);
      sizes.push_back(shape[axis]);
    }
    const Dims steps = dense_strides(sizes);
    Tensor result{nullptr, DType::int64, shape, {}};
    for (int d = 0; d < shape.size(); ++d) result.strides.push_back(0);
    for (int d = 0; d < steps.size(); ++d) result.strides[random.axes[d]] = steps[d];
    return result;
  }

  static void add_parts(Context& context, int index, const Program::Output& output,
                        const Dims& shape, LoopNest& loops) {
    const int axis = output.axis;
    require(axis < shape.size(), "axis ", axis, " is out of range for shape ", shape);
    Dims joined = shape;
    joined[axis] = Dims{shape[axis], output.parts}.product();
    Tensor part = context.output(index, output.dtype, joined);
    part.shape = shape;
    const int64_t step = part.numel() == 0 ? 0 : shape[axis] * part.strides[axis];
    for (int i = 0; i < output.parts; ++i) {
      loops.add(part);
      part.data = part.as<char>() + step * size_of(part.dtype);
    }
  }

  Program program_;
};

const Register<Pointwise> kPointwise("Pointwise");

}  // namespace
}  // namespace ortbridge::kernels::pointwise
