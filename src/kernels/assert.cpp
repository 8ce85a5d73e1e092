// Assert(condition) fails with `message` unless all of the condition is true. Its output is empty.
#include "kernels/operator.h"

namespace ortbridge::kernels {
namespace {

class Assert : public Kernel {
 public:
  explicit Assert(const Attributes& attributes)
      : message_(attributes.text("message").value_or("a condition does not hold")) {}

  void run(Context& context) const override {
    const Tensor condition = context.dense(context.input(0, DType::boolean));
    const auto* first = condition.as<const uint8_t>();
    require(std::count(first, first + condition.numel(), 0) == 0, message_);
    context.output(0, DType::boolean, {0});
  }

 private:
  std::string message_;
};

const Register<Assert> kAssert("Assert");

}  // namespace
}  // namespace ortbridge::kernels
