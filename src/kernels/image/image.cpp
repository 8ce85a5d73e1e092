#include "kernels/image/image.h"

namespace ortbridge::kernels {
namespace {

constexpr int64_t kLargestExtent = int64_t{1} << 30;

}  // namespace

Axes last_axes(const int64_t* first, int count, int64_t fill) {
  Axes result{fill, fill, fill};
  std::copy_n(first, count, result.end() - count);
  return result;
}

Dims Image::shape(int axes) const {
  Dims result{batch};
  for (int axis = 3 - axes; axis < 3; ++axis) result.push_back(size[axis]);
  result.push_back(channels);
  return result;
}

int image_axes(const Tensor& tensor) {
  require(tensor.rank() >= 3 && tensor.rank() <= 5,
          "an image must have 3 to 5 dimensions, but its shape is ", tensor.shape);
  return tensor.rank() - 2;
}

Tensor channels_last(const Tensor& tensor) {
  Tensor result = tensor;
  for (int d = 1; d < tensor.rank(); ++d) {
    const int from = d + 1 < tensor.rank() ? d + 1 : 1;
    result.shape[d] = tensor.shape[from];
    result.strides[d] = tensor.strides[from];
  }
  return result;
}

Image input_image(Context& context, int index, int axes, DType dtype) {
  const Tensor dense = context.dense(channels_last(context.input(index, dtype, axes + 2)));
  const bool narrow = dtype == DType::bfloat16;
  return {narrow ? nullptr : dense.as<float>(), dense.shape[0],
          last_axes(dense.shape.begin() + 1, axes, 1), dense.shape[-1],
          narrow ? dense.as<uint16_t>() : nullptr};
}

Image output_image(Context& context, Image image, int axes) {
  image.data = context.output(0, DType::float32, image.shape(axes)).as<float>();
  return image;
}

Axes input_sizes(Context& context, int index, int axes) {
  const Tensor sizes = context.dense(context.input(index, DType::int64, 1));
  require(sizes.shape[0] == axes, "input ", index, " must hold ", axes, " sizes, not ",
          sizes.shape[0]);
  const Axes result = last_axes(sizes.as<int64_t>(), axes, 1);
  for (int64_t size : result) {
    require(size >= 0 && size <= kLargestExtent, "input ", index, " holds the invalid size ", size);
  }
  return result;
}

std::vector<int64_t> window_attribute(const AttributeReader& attributes, IntegersName name,
                                      int count, int64_t least) {
  auto values = attributes.integers(name).value_or(std::vector<int64_t>(count, least));
  require(values.size() == count, name.c_str(), " must have ", count, " values, not ",
          values.size());
  for (int64_t value : values) {
    require(value >= least && value <= kLargestExtent, name.c_str(), " must be from ", least,
            " to ", kLargestExtent, ", not ", value);
  }
  return values;
}

Sliding::Sliding(const AttributeReader& attributes)
    : axes(static_cast<int>(
          attributes.integers("strides").value_or(std::vector<int64_t>()).size())) {
  require(axes >= 1 && axes <= 3, "strides must have 1 to 3 values, not ", axes);
  stride = last_axes(window_attribute(attributes, "strides", axes, 1).data(), axes, 1);
  dilation = last_axes(window_attribute(attributes, "dilations", axes, 1).data(), axes, 1);
  const auto pads = window_attribute(attributes, "pads", 2 * axes, 0);
  pad_before = last_axes(pads.data(), axes, 0);
  pad_after = last_axes(pads.data() + axes, axes, 0);
}

Axes Sliding::places(const Axes& size, const Axes& kernel, bool ceil_mode) const {
  Axes result{};
  for (int a = 0; a < 3; ++a) {
    require(kernel[a] >= 1 && kernel[a] <= kLargestExtent, "invalid kernel size ", kernel[a]);
    const int64_t padded = size[a] + pad_before[a] + pad_after[a];
    const int64_t extent = (kernel[a] - 1) * dilation[a] + 1;
    const int64_t room = padded - extent + (ceil_mode ? stride[a] - 1 : 0);
    require(room >= 0, "a window of ", extent, " does not fit a padded input of ", padded);
    result[a] = room / stride[a] + 1;
    // The last window must start before the padding does.
    if (ceil_mode && (result[a] - 1) * stride[a] >= size[a] + pad_before[a]) --result[a];
  }
  return result;
}

}  // namespace ortbridge::kernels
