#include "kernels/linalg/batch.h"

#include <cmath>
#include <utility>

namespace ortbridge::kernels::linalg {

bool Matrix::is_finite() const {
  return std::all_of(values_.begin(), values_.end(), [](double x) { return std::isfinite(x); });
}

Batch::Batch(const Tensor& tensor, int item_rank) : tensor_(tensor) {
  require(dtype() == DType::float32 || dtype() == DType::float64 || dtype() == DType::int32,
          "operands must be float32, float64 or int32, not ", dtype());
  require(tensor.rank() >= item_rank, "an operand needs at least ", item_rank,
          " dimensions, but its shape is ", tensor.shape);
  const int first = tensor.rank() - item_rank;
  for (int d = 0; d < first; ++d) shape_.push_back(tensor.shape[d]);
  if (item_rank >= 1) {
    rows_ = tensor.shape[first];
    row_stride_ = tensor.strides[first];
  }
  if (item_rank == 2) {
    columns_ = tensor.shape[-1];
    column_stride_ = tensor.strides[-1];
  }
  // Loops run along the other side of an empty matrix, and no memory bounds that.
  constexpr int64_t kMostEmptyLines = 1 << 24;
  require(std::min(rows_, columns_) > 0 ||
              Dims{shape_.product(), std::max(rows_, columns_)}.product() <= kMostEmptyLines,
          "empty matrices may have at most ", kMostEmptyLines, " rows or columns in all, not ",
          tensor.shape);
}

template <class Visit>
void Batch::visit(int64_t index, Visit each) const {
  int64_t offset = 0;
  for (int d = shape_.size() - 1; d >= 0; --d) {
    offset += index % shape_[d] * tensor_.strides[d];
    index /= shape_[d];
  }
  auto walk = [&](auto* data) {
    for (int64_t j = 0; j < columns_; ++j) {
      for (int64_t i = 0; i < rows_; ++i) {
        each(data[offset + i * row_stride_ + j * column_stride_], i, j);
      }
    }
  };
  if (dtype() == DType::float32) {
    walk(tensor_.as<float>());
  } else if (dtype() == DType::float64) {
    walk(tensor_.as<double>());
  } else {
    walk(tensor_.as<int32_t>());
  }
}

int64_t Batch::elements(int64_t parts) const {
  require(rows_ % parts == 0, "complex elements take two rows each, but there are ", rows_);
  return rows_ / parts;
}

Matrix Batch::read(int64_t index) const {
  Matrix item(rows_, columns_);
  visit(index, [&](auto element, int64_t i, int64_t j) { item(i, j) = element; });
  return item;
}

void Batch::write(int64_t index, const Matrix& item) const {
  visit(index, [&](auto& element, int64_t i, int64_t j) { element = item(i, j); });
}

void Batch::write(int64_t index, double number) const {
  visit(index, [&](auto& element, int64_t, int64_t) { element = number; });
}

const Batch& Batch::square() const {
  require(rows_ == columns_, "the matrices must be square, not ", rows_, " by ", columns_);
  return *this;
}

const Batch& Batch::alongside(const Batch& other) const {
  require(shape_ == other.shape_, "the operands must have the same batch dimensions, not ", shape_,
          " and ", other.shape_);
  return *this;
}

Batch Batch::output(Context& context, int i, DType dtype, const Dims& item) const {
  Dims shape = shape_;
  for (int d = item.size() - 1; d >= 0; --d) shape.push_back(item[d]);
  Tensor tensor = context.output(i, dtype, shape);
  if (item.size() == 2) {
    std::swap(tensor.shape[-1], tensor.shape[-2]);
    std::swap(tensor.strides[-1], tensor.strides[-2]);
  }
  return {tensor, item.size()};
}

void Batch::for_each(Context& context, const std::function<void(int64_t)>& body) const {
  // Empty items take no memory, so nothing else bounds their number.
  constexpr int64_t kMostEmptyItems = 1 << 20;
  require((rows_ > 0 && columns_ > 0) || shape_.product() <= kMostEmptyItems,
          "a batch may hold at most ", kMostEmptyItems, " empty matrices, not ", shape_);
  const int64_t cost = Dims{rows_ + 1, columns_ + 1, std::min(rows_, columns_) + 1}.product();
  context.parallel_ranges(shape_.product(), cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace ortbridge::kernels::linalg
