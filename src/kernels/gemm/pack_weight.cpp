// PackWeight(b [K, N]) gives the panels of schema/weight_layouts.h, in b's dtype or in `format`.
#include "kernels/gemm/formats/format.h"

namespace ortbridge::kernels {
namespace {

class PackWeight : public Kernel {
 public:
  explicit PackWeight(const AttributeReader& attributes) : format_(named_format(attributes)) {}

  void run(Context& context) const override {
    const WeightFormat& format = format_ ? *format_ : weight_format(context.input(0).dtype);
    const Tensor& weight = context.input(0, format.layout.source, 2);
    const Tensor panels =
        context.output(0, format.layout.stored,
                       Dims(format.layout.packed_shape(weight.shape[0], weight.shape[1])));
    if (panels.numel() != 0) format.pack(context, weight, panels);
  }

 private:
  const WeightFormat* format_;
};

const Register<PackWeight> kPackWeight("PackWeight");

}  // namespace
}  // namespace ortbridge::kernels
