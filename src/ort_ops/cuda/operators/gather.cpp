// GatherSlices (x, indices...) -> y and GatherElements (x, index) -> y, as on the CPU. Each is a
// program that works out an offset into x. An index out of range fails on the device.
#include "ort_ops/cuda/launcher.h"

namespace ortbridge::cuda {
namespace {

class ProgramText {
 public:
  // Gives the name of the statement's value.
  std::string add(const std::string& op, DType dtype, const std::string& operands = "") {
    text += op + " " + std::string(name_of(dtype)) + operands + "; ";
    return " %" + std::to_string(count_++);
  }
  std::string text;

 private:
  int count_ = 0;
};

// Its inputs are each index with the size and the stride of its axis, and then x.
std::string gather_program(std::span<const Operand> inputs, bool wraps) {
  constexpr DType kInt = DType::int64;
  ProgramText p;
  const std::string zero = p.add("constant", kInt, " 0");
  std::string offset = zero;
  for (const Operand& given : inputs.subspan(1)) {
    std::string index = p.add("cast", kInt, p.add("input", given.dtype));
    const std::string size = p.add("input", kInt), stride = p.add("input", kInt);
    if (wraps) {
      const std::string negative = p.add("lt", DType::boolean, index + zero);
      index = p.add("where", kInt, negative + p.add("add", kInt, index + size) + index);
    }
    index = p.add("checked", kInt, index + size);
    offset = p.add("add", kInt, offset + p.add("mul", kInt, index + stride));
  }
  const std::string result = p.add("gather", inputs[0].dtype, offset);
  return p.text + "output" + result;
}

template <bool kSlices>
class Gather : public Kernel {
 public:
  explicit Gather(const AttributeReader& attributes)
      : axis_(static_cast<int>(attributes.integer("axis").value())),
        wraps_(attributes.integer("wrap").value_or(0) != 0),
        sizes_vary_(Launcher::sizes_vary(attributes)) {}

  void run(Context& context) const override {
    const std::span<const Operand> inputs = context.inputs(), indices = inputs.subspan(1);
    std::call_once(made_,
                   [&] { launcher_ = Launcher::of(gather_program(inputs, wraps_), sizes_vary_); });
    const Operand& x = inputs[0];
    const Dims picked = common_shape(indices);
    const int count = static_cast<int>(indices.size());
    const int trailing = kSlices ? x.rank() - axis_ - count : 0;
    const Tensor start = kSlices ? start_of_slices(x, picked, count) : start_of_elements(x, picked);
    const Dims& shape = start.shape;
    const Tensor y = context.output(0, x.dtype, shape);
    if (y.numel() == 0) return;
    require(x.numel() != 0, "an index is out of bounds for an empty tensor of shape ", x.shape);

    std::vector<Operand> operands;
    for (int k = 0; k < count; ++k) {
      Operand index = broadcast(indices[k], picked);
      for (int d = 0; d < trailing; ++d) {
        index.shape.push_back(1);
        index.strides.push_back(0);
      }
      operands.push_back(broadcast(index, shape));
      for (const int64_t number : {x.shape[axis_ + k], x.strides[axis_ + k]}) {
        operands.push_back(broadcast({{.dtype = DType::int64}, number}, shape));
      }
    }
    operands.push_back({start, x.first_position});
    operands.push_back({y});
    launcher_->launch(context, shape, operands);
  }

 private:
  // For each element of the result, the element of x that it would be if all indices were 0.
  Tensor start_of_slices(const Tensor& x, const Dims& picked, int count) const {
    Tensor start{x.data, x.dtype};
    const auto add = [&](int64_t size, int64_t stride) {
      start.shape.push_back(size);
      start.strides.push_back(stride);
    };
    for (int d = 0; d < axis_; ++d) add(x.shape[d], x.strides[d]);
    for (const int64_t size : picked) add(size, 0);
    for (int d = axis_ + count; d < x.rank(); ++d) add(x.shape[d], x.strides[d]);
    return start;
  }

  Tensor start_of_elements(const Tensor& x, const Dims& picked) const {
    if (picked.product() == 0) return {nullptr, x.dtype, picked};
    bool fits = picked.size() == x.rank();
    for (int d = 0; fits && d < x.rank(); ++d) fits = d == axis_ || picked[d] <= x.shape[d];
    require(fits, "an index of shape ", picked, " does not fit shape ", x.shape);
    Tensor start{x.data, x.dtype, picked, x.strides};
    start.strides[axis_] = 0;
    return start;
  }

  int axis_;
  bool wraps_, sizes_vary_;
  // The program depends on the operands' dtypes, which no attribute tells.
  mutable std::once_flag made_;
  mutable std::shared_ptr<Launcher> launcher_;
};

const Register<Gather<true>> kGatherSlices("GatherSlices");
const Register<Gather<false>> kGatherElements("GatherElements");

}  // namespace
}  // namespace ortbridge::cuda
