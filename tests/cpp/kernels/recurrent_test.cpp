#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "kernel_harness.h"
#include "schema/recurrent_cells.h"

namespace ortbridge::testing {
namespace {

using Numbers = std::vector<double>;

Numbers numbers_of(const Array& dense) {
  return {dense.as<float>(), dense.as<float>() + dense.numel()};
}

double dot(const Numbers& a, const Numbers& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void expect_near(const Array& actual, const Numbers& expected) {
  ASSERT_EQ(actual.numel(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_NEAR(actual.as<float>()[i], expected[i], 2e-5 * (1 + std::abs(expected[i]))) << i;
  }
}

// All dense. The last three are by direction.
struct Operands {
  Numbers start, gates, weights, biases;
};

struct Layer {
  const Cell& cell;
  int64_t directions, units;
  std::vector<int64_t> batch_sizes;
  bool is_packed;

  int64_t batch() const { return batch_sizes[0]; }
  int64_t width() const { return cell.gates * units; }
  int64_t rows_before(int64_t time) const {
    return std::accumulate(batch_sizes.begin(), batch_sizes.begin() + time, int64_t{0});
  }
  int64_t rows() const { return rows_before(std::ssize(batch_sizes)); }
  Dims shape(int64_t last) const {
    return is_packed ? Dims{rows(), last} : Dims{std::ssize(batch_sizes), batch(), last};
  }

  void step(const double* x, const Numbers& hidden, double* h, double* c) const {
    const auto sigmoid = [](double v) { return 1 / (1 + std::exp(-v)); };
    for (int64_t u = 0; u < units; ++u) {
      const auto sum = [&](int gate) { return x[gate * units + u] + hidden[gate * units + u]; };
      if (cell.kind == Cell::lstm) {
        c[u] = sigmoid(sum(1)) * c[u] + sigmoid(sum(0)) * std::tanh(sum(2));
        h[u] = sigmoid(sum(3)) * std::tanh(c[u]);
      } else if (cell.kind == Cell::gru) {
        const double n = std::tanh(x[2 * units + u] + sigmoid(sum(0)) * hidden[2 * units + u]);
        h[u] = (1 - sigmoid(sum(1))) * n + sigmoid(sum(1)) * h[u];
      } else {
        h[u] = cell.kind == Cell::tanh ? std::tanh(sum(0)) : std::max(sum(0), 0.0);
      }
    }
  }

  // y and the last states.
  std::pair<Numbers, Numbers> reference(const Operands& given) const {
    const int64_t steps = std::ssize(batch_sizes);
    Numbers y(rows() * directions * units), end = given.start, hidden(width());
    for (int64_t d = 0; d < directions; ++d) {
      for (int64_t index = 0; index < steps; ++index) {
        const int64_t time = d == 0 ? index : steps - 1 - index;
        for (int64_t b = 0; b < batch_sizes[time]; ++b) {
          double* h = &end[(d * batch() + b) * units];
          for (int64_t j = 0; j < width(); ++j) {
            hidden[j] = std::inner_product(h, h + units, &given.weights[(d * width() + j) * units],
                                           given.biases[d * width() + j]);
          }
          const int64_t row = rows_before(time) + b;
          step(&given.gates[(d * rows() + row) * width()], hidden, h,
               h + (cell.states - 1) * directions * batch() * units);
          std::copy_n(h, units, &y[(row * directions + d) * units]);
        }
      }
    }
    return {y, end};
  }
};

// The gradients of the weights and biases, from those that the kernel gives.
void add_weight_gradients(const Layer& layer, const Array& previous, const Array& dhidden,
                          Operands& gradients) {
  const int64_t units = layer.units, width = layer.width();
  gradients.weights.resize(layer.directions * width * units);
  gradients.biases.resize(layer.directions * width);
  for (int64_t row = 0; row < layer.directions * layer.rows(); ++row) {
    for (int64_t j = 0; j < width; ++j) {
      const double gradient = dhidden.as<float>()[row * width + j];
      const int64_t at = row / layer.rows() * width + j;
      gradients.biases[at] += gradient;
      for (int64_t u = 0; u < units; ++u) {
        gradients.weights[at * units + u] += gradient * previous.as<float>()[row * units + u];
      }
    }
  }
}

// Beside the same weights in float32, only the rounding of each product's other operand shows.
void check_in_bfloat16(const Layer& layer, const Inputs& wide, const Array& dy, const Array& dend) {
  Inputs narrow = wide;
  for (size_t i = 3; i < wide.size(); i += 3) narrow[i] = cut_to_bfloat16(*wide[i]);
  const AttributeMap attributes{{"cell", std::string(layer.cell.name)}};
  const std::vector<Array> forward = run_kernel("Recurrent", attributes, wide, 3);
  const auto results = [&](const Inputs& inputs) {
    Inputs back{inputs[0], inputs[1], forward[0], forward[2], dy, dend};
    for (size_t i = 3; i < inputs.size(); i += 3) back.push_back(inputs[i]);
    const int count = layer.cell.kind == Cell::gru ? 4 : 3;
    std::vector<Array> all = run_kernel("RecurrentGrad", attributes, back, count);
    all.push_back(run_kernel("Recurrent", attributes, inputs, 2)[0]);
    return all;
  };
  const std::vector<Array> expected = results(wide);
  on_every_kernel([&] {
    const std::vector<Array> actual = results(narrow);
    for (size_t i = 0; i < expected.size(); ++i) {
      const Numbers a = numbers_of(actual[i]), e = numbers_of(expected[i]);
      EXPECT_LE(dot(a, a) - 2 * dot(a, e) + dot(e, e), dot(e, e) / (128 * 128)) << "result " << i;
    }
  });
}

void check(const Layer& layer) {
  SCOPED_TRACE(std::string(layer.cell.name) + " of " + std::to_string(layer.units));
  const Array start =
      Array::random({layer.cell.states, layer.directions, layer.batch(), layer.units}, 1);
  std::optional<Array> sizes;
  if (layer.is_packed) {
    sizes = Array::of(DType::int64, {std::ssize(layer.batch_sizes)}, layer.batch_sizes);
  }
  Operands given{numbers_of(start)};
  Inputs inputs{start, sizes}, weights;
  for (unsigned d = 0; d < layer.directions; ++d) {
    const Array weight = Array::random({layer.width(), layer.units}, 2 + d);
    for (float& x : std::span(weight.as<float>(), weight.numel())) {
      x /= std::sqrt(static_cast<float>(layer.units));
    }
    const auto add = [&](const Array& array, Numbers& all) {
      inputs.emplace_back(array);
      std::ranges::copy(numbers_of(array), std::back_inserter(all));
    };
    add(Array::random(layer.shape(layer.width()), 4 + d), given.gates);
    add(weight, given.weights);
    add(Array::random({layer.width()}, 6 + d), given.biases);
    weights.emplace_back(weight);
  }
  const Array dy = Array::random(layer.shape(layer.directions * layer.units), 8);
  const Array dend = Array::random(start.shape, 9);
  const auto expected = layer.reference(given);

  // The loss's slope in a random direction of each operand, by central differences.
  constexpr Numbers Operands::* kParts[] = {&Operands::start, &Operands::gates, &Operands::weights,
                                            &Operands::biases};
  Operands ways;
  Numbers slopes;
  for (const auto part : kParts) {
    ways.*part = numbers_of(Array::random({std::ssize(given.*part)}, 10));
    const auto loss = [&](double distance) {
      Operands moved = given;
      for (size_t i = 0; i < (given.*part).size(); ++i)
        (moved.*part)[i] += distance * (ways.*part)[i];
      const auto [y, end] = layer.reference(moved);
      return dot(y, numbers_of(dy)) + dot(end, numbers_of(dend));
    };
    slopes.push_back((loss(1e-8) - loss(-1e-8)) / 2e-8);
  }

  const AttributeMap attributes{{"cell", std::string(layer.cell.name)}};
  on_every_target([&] {
    const auto results = run_kernel("Recurrent", attributes, inputs, 3);
    expect_near(results[0], expected.first);
    expect_near(results[1], expected.second);
    expect_near(run_kernel("Recurrent", attributes, inputs, 2)[0], expected.first);

    Inputs back{start, sizes, results[0], results[2], dy, dend};
    back.insert(back.end(), weights.begin(), weights.end());
    const auto of =
        run_kernel("RecurrentGrad", attributes, back, layer.cell.kind == Cell::gru ? 4 : 3);
    Operands gradients{numbers_of(of[0]), numbers_of(of[2])};
    add_weight_gradients(layer, of[1], of.back(), gradients);
    for (size_t i = 0; i < slopes.size(); ++i) {
      const Numbers& gradient = gradients.*kParts[i];
      EXPECT_NEAR(dot(gradient, ways.*kParts[i]), slopes[i],
                  1e-4 * std::sqrt(dot(gradient, gradient)))
          << "operand " << i;
    }
  });
  check_in_bfloat16(layer, inputs, dy, dend);
}

TEST(Recurrent, MatchesTheFormulasAndTheirSlopes) {
  for (const Cell& cell : kCells) {
    check({cell, 1, 1, {1}, false});
    check({cell, 2, 5, {2, 2, 2}, false});
    check({cell, 2, 3, {3, 2, 2, 1}, true});
  }
}

TEST(Recurrent, SharesRowsAmongThreads) {
  for (const Cell& cell : kCells) {
    check({cell, 1, 67, {80, 80}, false});
    check({cell, 2, 50, {57, 30, 29, 4, 1}, true});
  }
}

TEST(Recurrent, SharesUnitsAmongThreads) {
  check({*find_cell("lstm"), 1, 270, {2, 2, 2}, false});
  check({*find_cell("gru"), 2, 200, {5, 3, 1}, true});
}

TEST(Recurrent, RefusesBatchSizesThatDoNotFit) {
  for (const std::vector<int64_t>& sizes :
       {std::vector<int64_t>{1, 2}, {3, 0}, {2, 2}, {1, 1}, {2, -1}}) {
    const Inputs inputs{Array::random({1, 1, 2, 4}, 1), Array::of(DType::int64, {2}, sizes),
                        Array::random({3, 4}, 2), Array::random({4, 4}, 3)};
    EXPECT_THROW(run_kernel("Recurrent", {{"cell", "tanh"}}, inputs, 2), std::invalid_argument);
  }
}

}  // namespace
}  // namespace ortbridge::testing
