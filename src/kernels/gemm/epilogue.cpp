#include "kernels/gemm/epilogue.h"

namespace ortbridge::kernels {

Epilogue::Epilogue(Context& context, const pointwise::Program& program, int64_t product_input,
                   int first_input, const Dims& shape, bool in_place)
    : program_(program), product_input_(product_input), in_place_(in_place) {
  const std::vector<DType>& inputs = program.inputs();
  require(shape.size() == 2, "an epilogue needs a matrix, not the shape ", shape);
  require(product_input >= 0 && product_input < inputs.size() &&
              inputs[product_input] == DType::float32,
          "the epilogue has no float32 input ", product_input);
  require(
      program.random_steps().empty() && inputs.size() + program.outputs().size() <= kMostWindows,
      "an epilogue must have no random step, and at most ", kMostWindows, " operands");
  require(program.outputs().size() == context.output_count(), "the epilogue has ",
          program.outputs().size(), " outputs, not ", context.output_count());
  for (const DType dtype : inputs) {
    if (count_ == product_input) {
      windows_[count_++] = {};
      continue;
    }
    const Tensor input = context.input(first_input++, dtype).broadcast_to(shape);
    windows_[count_++] = rectangle_at(input.data, input.strides[0], input.strides[1]);
  }
  int index = 0;
  for (const pointwise::Program::Output& described : program.outputs()) {
    require(described.parts == 1, "an epilogue must not join its outputs");
    if (in_place) {
      require(program.outputs().size() == 1 && described.dtype == DType::float32,
              "the epilogue must have one output, of float32");
      windows_[count_++] = {};
      continue;
    }
    const Tensor output = context.output(index++, described.dtype, shape);
    windows_[count_++] = rectangle_at(output.data, shape[1]);
    if (room_ == nullptr && output.dtype == DType::float32) room_ = output.as<float>();
  }
}

std::span<const Companion> Epilogue::companions(int64_t row, int64_t column,
                                                Companions& room) const {
  const size_t inputs = program_.inputs().size();
  size_t count = 0;
  for (size_t i = 0; i < count_ && count < room.size(); ++i) {
    const Rectangle& window = windows_[i];
    if (window.row_stride == 0 || window.column_stride != 1 || window.data == room_) continue;
    const auto width = static_cast<int64_t>(
        size_of(i < inputs ? program_.inputs()[i] : program_.outputs()[i - inputs].dtype));
    room[count++] = {window.from(row, column).start(width), window.row_stride * width, width};
  }
  return {room.data(), count};
}

void Epilogue::run(int64_t row, int64_t column, int64_t rows, int64_t columns,
                   const Rectangle& product, int64_t row_step) const {
  Rectangle windows[kMostWindows];
  for (int i = 0; i < count_; ++i) {
    windows[i] = windows_[i].from(row, column);
    windows[i].row_stride *= row_step;
  }
  // The program knows an input that it will overwrite by its base address.
  const Rectangle in_room = rectangle_at(room_, product.row_stride).from(row, column);
  const bool is_there = room_ && in_room.start(sizeof(float)) == product.start(sizeof(float));
  windows[product_input_] = is_there ? in_room : product;
  if (in_place_) windows[count_ - 1] = product;
  program_.run(rows, columns, std::span(windows, count_));
}

}  // namespace ortbridge::kernels
