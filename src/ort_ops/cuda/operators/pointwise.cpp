// Pointwise(inputs...) {program}: runs a program of codegen/kernel_spec.h over its broadcast
// inputs. Assert(condition) {message, fails} fails on the device unless all of the condition is
// true, or at once if it is known to. Its output is empty.
#include "ort_ops/cuda/launcher.h"
#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {
namespace {

class Pointwise : public Kernel {
 public:
  explicit Pointwise(const AttributeReader& attributes)
      : launcher_(Launcher::of(attributes.text("program").value(), attributes)),
        sizes_vary_(Launcher::sizes_vary(attributes)) {}

  void run(Context& context) const override {
    const KernelSpec& program = launcher_->program();
    const Dims shape = common_shape(context.inputs());
    std::vector<Operand> operands;
    operands.reserve(context.inputs().size() + 2 * program.outputs.size());
    for (const Operand& input : context.inputs()) operands.push_back(broadcast(input, shape));
    for (int i = 0; i < program.outputs.size(); ++i) add_parts(context, i, shape, operands);
    launcher_->launch(context, shape, operands);
  }

 private:
  void clear_padding(Context& context, Tensor rows, int64_t used) const {
    if (rows.numel() == 0) return;
    rows.data = rows.as<char>() + used * size_of(rows.dtype);
    rows.shape[-1] -= used;
    const Operand padding[] = {{rows}};
    Launcher::of("constant " + std::string(name_of(rows.dtype)) + " 0; output %0", sizes_vary_)
        ->launch(context, rows.shape, padding);
  }

  void add_parts(Context& context, int index, const Dims& shape,
                 std::vector<Operand>& operands) const {
    const KernelSpec& program = launcher_->program();
    const auto& [kind, terms, axis, padded_length] = program.outputs[index];
    const DType dtype = program.terms[terms[0]].dtype;
    if (kind == KernelSpec::Output::Kind::partial) {
      int64_t length = 1;
      for (const int reduced : program.axes) length *= shape[reduced];
      const Tensor sums = context.output(index, dtype, {kPartialRows, length});
      operands.push_back({Tensor{sums.data, dtype}.broadcast_to(shape)});
      return;
    }
    Dims sizes = shape;
    if (kind == KernelSpec::Output::Kind::total) {
      for (const int reduced : program.axes) sizes[reduced] = 1;
    }
    Dims joined = sizes;
    if (terms.size() > 1) joined[axis] *= std::ssize(terms);
    if (padded_length != 0) joined[-1] = padded_length;
    Tensor part = context.output(index, dtype, joined);
    if (padded_length != 0) clear_padding(context, part, sizes[-1]);
    part.shape = sizes;
    for (size_t i = 0; i < terms.size(); ++i) {
      if (i > 0) part.data = part.as<char>() + sizes[axis] * part.strides[axis] * size_of(dtype);
      operands.push_back({part.broadcast_to(shape)});
    }
  }

  std::shared_ptr<Launcher> launcher_;
  bool sizes_vary_;
};

class Assert : public Kernel {
 public:
  explicit Assert(const AttributeReader& attributes)
      : launcher_(Launcher::of("input bool; require bool %0", attributes)),
        fails_(attributes.integer("fails").has_value()) {}

  void run(Context& context) const override {
    require(!fails_, launcher_->program().message);
    launcher_->launch(context, context.inputs()[0].shape, context.inputs());
    context.output(0, DType::boolean, {0});
  }

 private:
  std::shared_ptr<Launcher> launcher_;
  bool fails_;
};

const Register<Pointwise> kPointwise("Pointwise");
const Register<Assert> kAssert("Assert");

}  // namespace
}  // namespace ortbridge::cuda
