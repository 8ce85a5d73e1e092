#include "kernels/gemm/formats/format.h"

namespace ortbridge::kernels {
namespace {

// In the order of kWeightLayouts.
const WeightFormat* formats[std::size(kWeightLayouts)];

}  // namespace

void add_format(const WeightFormat& format) { formats[&format.layout - kWeightLayouts] = &format; }

const WeightFormat* named_format(const AttributeReader& attributes) {
  const std::optional<std::string> name = attributes.text("format");
  return name ? &weight_format(*name) : nullptr;
}

const WeightFormat& weight_format(std::string_view name) {
  const WeightLayout* layout = weight_layout(name);
  require(layout != nullptr, "this release knows no weight format '", name, "'");
  return *formats[layout - kWeightLayouts];
}

const WeightFormat& weight_format(DType dtype) {
  const WeightLayout* layout = weight_layout(dtype);
  require(layout != nullptr, "a weight cannot be ", dtype);
  return *formats[layout - kWeightLayouts];
}

std::optional<int64_t> size_attribute(const AttributeReader& attributes, IntegerName name) {
  const std::optional<int64_t> size = attributes.integer(name);
  require(size.value_or(0) >= 0 && size.value_or(0) <= INT32_MAX, name.c_str(),
          " must be a size, not ", size.value_or(0));
  return size;
}

void require_packed(const Tensor& panels, const WeightLayout& layout, int64_t depth,
                    int64_t columns) {
  const Dims expected(layout.packed_shape(depth, columns));
  require(panels.shape == expected, "the packed operand must have shape ", expected, ", not ",
          panels.shape);
}

void copy_to_panels(Context& context, const Tensor& weight, void* panels) {
  const int64_t depth = weight.shape[0], columns = weight.shape[1];
  const size_t width = size_of(weight.dtype);
  const Rectangle source = rectangle_at(weight.data, weight.strides[0], weight.strides[1]);
  const int64_t size = depth * kPanelWidth;
  context.parallel_ranges(ceil_div(columns, kPanelWidth), size, [&](int64_t i, int64_t end, int) {
    for (; i < end; ++i) {
      const Rectangle panel{panels, kPanelWidth, 1, i * size};
      const int64_t count = std::min(kPanelWidth, columns - i * kPanelWidth);
      if (count < kPanelWidth) std::memset(panel.start(width), 0, size * width);
      copy_rectangle(depth, count, width, source.from(0, i * kPanelWidth), panel);
    }
  });
}

}  // namespace ortbridge::kernels
