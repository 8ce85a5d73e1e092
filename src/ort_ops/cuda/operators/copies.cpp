// Concat(parts...) {axis} and CopyInto(target, values), as on the CPU.
#include "ort_ops/cuda/launcher.h"

namespace ortbridge::cuda {
namespace {

class Concat : public Kernel {
 public:
  explicit Concat(const AttributeReader& attributes)
      : axis_(static_cast<int>(attributes.integer("axis").value())),
        sizes_vary_(Launcher::sizes_vary(attributes)) {}

  void run(Context& context) const override {
    const std::vector<Operand>& parts = context.inputs();
    Dims shape = parts[0].shape;
    for (size_t i = 1; i < parts.size(); ++i) shape[axis_] += parts[i].shape[axis_];
    Tensor target = context.output(0, parts[0].dtype, shape);
    if (target.numel() == 0) return;
    for (const Operand& part : parts) {
      target.shape[axis_] = part.shape[axis_];
      copy(context, part, target, sizes_vary_);
      target.data =
          target.as<char>() + part.shape[axis_] * target.strides[axis_] * size_of(target.dtype);
    }
  }

 private:
  int axis_;
  bool sizes_vary_;
};

class CopyInto : public Kernel {
 public:
  explicit CopyInto(const AttributeReader& attributes)
      : sizes_vary_(Launcher::sizes_vary(attributes)) {}

  void run(Context& context) const override {
    const Operand& target = context.inputs()[0];
    Operand values = context.inputs()[1];
    context.give_written_input();
    // The values may be another view of the same input, as in x[1:] = x[:-1].
    if (!values.first_position && values.may_overlap(target)) {
      const Tensor saved = context.scratch(target.dtype, target.shape);
      copy(context, values, saved, sizes_vary_);
      values = {saved};
    }
    copy(context, values, target, sizes_vary_);
  }

 private:
  bool sizes_vary_;
};

const Register<Concat> kConcat("Concat");
const Register<CopyInto> kCopyInto("CopyInto");

}  // namespace
}  // namespace ortbridge::cuda
