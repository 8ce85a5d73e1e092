#include "kernels/gemm/tile.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

using kernels::Matrix;

Matrix matrix_of(const Array& array) {
  return {array.as<float>(), array.strides[0], array.strides[1]};
}

// Row-major, column-major, or with gaps along both axes.
Array random_matrix(int64_t rows, int64_t columns, unsigned layout, unsigned seed) {
  if (layout == 0) return Array::random({rows, columns}, seed);
  if (layout == 1) return Array::random({columns, rows}, seed).permuted({1, 0});
  Array array = Array::random({rows, 2 * columns}, seed);
  array.shape[1] = columns;
  array.strides[1] = 2;
  return array;
}

TEST(Tile, MatchesThePlainSumForAnySizesAndStrides) {
  on_every_target([] {
    std::mt19937 random(1);
    for (int trial = 0; trial < 200; ++trial) {
      const int64_t rows = 1 + random() % 15;
      const int64_t columns = 1 + random() % 150;
      const int64_t depth = random() % 40;
      const Array a = random_matrix(rows, depth, random() % 3, random());
      const Array b = random_matrix(depth, columns, random() % 3, random());
      const Array bias = Array::random({columns}, random());
      const Array packed = Array::empty(DType::float32, {kernels::packed_size(depth, columns)});
      const Array c = Array::empty(DType::float32, {rows, columns + 1});
      kernels::multiply({.rows = rows,
                         .columns = columns,
                         .depth = depth,
                         .a = matrix_of(a),
                         .b = pack_panels(matrix_of(b), depth, columns, packed.as<float>()),
                         .c = c.as<float>(),
                         .c_stride = columns + 1,
                         .addend = trial % 2 ? bias.as<float>() : nullptr,
                         .scale = 0.5F,
                         .upcoming = {b.as<float>(), depth, columns, b.strides[0]}});
      for (int64_t i = 0; i < rows; ++i) {
        ASSERT_TRUE(std::isnan(c.at({i, columns}))) << "wrote past the last column";
        for (int64_t j = 0; j < columns; ++j) {
          double sum = 0;
          for (int64_t k = 0; k < depth; ++k) sum += double{a.at({i, k})} * b.at({k, j});
          ASSERT_NEAR(c.at({i, j}), sum / 2 + (trial % 2 ? bias.at({j}) : 0), 1e-5);
        }
      }
    }
  });
}

TEST(Tile, SumsSegmentsOfOperandsInPlaceIntoC) {
  on_every_target([] {
    const Array a = Array::random({7, 30}, 1);
    const Array b = Array::random({12, 80}, 2);
    const Array before = Array::random({7, 80}, 3);
    const Array c = Array::random({7, 80}, 3);
    const kernels::Segment segments[] = {{2, 0, 5}, {20, 5 * 80, 7}};
    kernels::multiply({.rows = 7,
                       .columns = 80,
                       .a = matrix_of(a),
                       .b = {b.as<float>(), 80},
                       .c = c.as<float>(),
                       .c_stride = 80,
                       .addend = c.as<float>(),
                       .addend_stride = 80,
                       .segments = segments});
    for (int64_t i = 0; i < 7; ++i) {
      for (int64_t j = 0; j < 80; ++j) {
        double sum = before.at({i, j});
        for (int64_t k = 0; k < 12; ++k) sum += a.at({i, k < 5 ? k + 2 : k + 15}) * b.at({k, j});
        ASSERT_NEAR(c.at({i, j}), sum, 1e-5);
      }
    }
  });
}

}  // namespace
}  // namespace ortbridge::testing
