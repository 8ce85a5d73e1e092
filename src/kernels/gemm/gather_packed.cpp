// GatherPacked(panels, index) is an embedding whose table [packed_columns, depth] was transposed
// and packed in a quantizing `format`. So a language model's last layer can share the panels.
#include "kernels/core/walk.h"
#include "kernels/gemm/formats/integer_format.h"
#include "kernels/index/addressing.h"

namespace ortbridge::kernels {
namespace {

class GatherPacked : public Kernel {
 public:
  explicit GatherPacked(const AttributeReader& attributes)
      : format_(quantizing_format(attributes)),
        addressing_(attributes.integer("wrap").value_or(0) != 0),
        rows_(size_attribute(attributes, "packed_columns").value_or(0)),
        depth_(size_attribute(attributes, "depth").value_or(0)) {}

  void run(Context& context) const override {
    const Tensor panels = context.dense(context.input(0, DType::uint8));
    require_packed(panels, format_.layout, depth_, rows_);
    const Selection rows = addressing_.select(context, {nullptr, DType::uint8, {rows_}, {1}}, 1);
    Dims shape = rows.shape;
    shape.push_back(depth_);
    const Tensor y = context.output(0, DType::float32, shape);
    if (y.numel() == 0) return;
    const Walk walk(rows.shape, {rows.offset_strides});
    context.parallel_ranges(walk.count(), 4 * depth_, [&](int64_t begin, int64_t end, int) {
      walk.runs(begin, end, [&](Walk::Offsets at, int64_t position, int64_t length) {
        for (int64_t i = 0; i < length; ++i) {
          format_.read_column(panels, rows.offsets[at[0] + i * walk.steps()[0]], depth_,
                              y.as<float>() + (position + i) * depth_);
        }
      });
    });
  }

 private:
  const QuantizingFormat& format_;
  Addressing addressing_;
  int64_t rows_;
  int64_t depth_;
};

const Register<GatherPacked> kGatherPacked("GatherPacked");

}  // namespace
}  // namespace ortbridge::kernels
