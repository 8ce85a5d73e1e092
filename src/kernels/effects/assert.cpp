// Assert(condition) fails with `message` unless all of the condition is true. Its output is empty.
// With `bad_matrix`, the failure is a BadMatrix.
#include "kernels/core/operator.h"

namespace ortbridge::kernels {
namespace {

class Assert : public Kernel {
 public:
  explicit Assert(const AttributeReader& attributes)
      : message_(attributes.text("message").value_or("a condition does not hold")),
        bad_matrix_(attributes.integer("bad_matrix").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Tensor condition = context.dense(context.input(0, DType::boolean));
    const auto* first = condition.as<const uint8_t>();
    const bool holds = std::count(first, first + condition.numel(), 0) == 0;
    if (!holds && bad_matrix_) throw BadMatrix(message_);
    require(holds, message_);
    context.output(0, DType::boolean, {0});
  }

 private:
  std::string message_;
  bool bad_matrix_;
};

const Register<Assert> kAssert("Assert");

}  // namespace
}  // namespace ortbridge::kernels
