#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "kernel_harness.h"
#include "kernels/elementwise/program.h"
#include "schema/random.h"

namespace ortbridge::testing {
namespace {

using kernels::rectangle_at;
using kernels::pointwise::Program;

std::vector<Array> run(const std::string& program, const Inputs& inputs, int outputs = 1) {
  return run_kernel("Pointwise", {{"program", program}}, inputs, outputs);
}

template <class Visit>
void for_each_index(const Dims& shape, Visit visit) {
  for (int64_t position = 0; position < shape.product(); ++position) {
    Dims index = shape;
    int64_t rest = position;
    for (int d = shape.size() - 1; d >= 0; rest /= shape[d--]) index[d] = rest % shape[d];
    visit(index, position);
  }
}

Dims random_shape(std::mt19937& random) {
  constexpr int64_t kSizes[] = {1, 2, 3, 16, 17, 32, 70};
  if (random() % 16 == 0) return {2, 8200 + static_cast<int64_t>(random() % 40)};
  Dims shape;
  for (unsigned rank = random() % 5; shape.size() < rank && shape.product() < 300;) {
    shape.push_back(kSizes[random() % std::size(kSizes)]);
  }
  return shape;
}

// Random bytes, with the axes in any order, and some of them repeated or with gaps.
Array random_view(DType dtype, const Dims& shape, std::mt19937& random, bool may_repeat = true) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (random() % 2 == 0) std::ranges::shuffle(order, random);
  Dims strides = shape;
  int64_t span = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    strides[order[d]] = may_repeat && random() % 5 == 0 ? 0 : span * (random() % 6 == 0 ? 2 : 1);
    span = std::max(span, strides[order[d]] * shape[order[d]]);
  }
  Array view = Array::empty(dtype, {span});
  if (dtype == DType::float32) {
    std::generate_n(view.as<float>(), span, [&] { return static_cast<float>(random() % 99); });
  } else {
    std::generate_n(view.as<char>(), span * size_of(dtype), std::ref(random));
  }
  view.shape = shape;
  view.strides = strides;
  return view;
}

std::string bytes_at(const Array& array, const Dims& index) {
  const int64_t offset = &array.at<char>(index) - array.as<char>();
  return {array.as<char>() + offset * size_of(array.dtype), size_of(array.dtype)};
}

TEST(Pointwise, RunsAChainOverAnyStrides) {
  on_every_target([] {
    std::mt19937 random(1);
    for (int trial = 0; trial < 150; ++trial) {
      const Dims shape = random_shape(random);
      const Array x = random_view(DType::float32, shape, random);
      const Array y = random_view(DType::float32, shape, random);
      const auto out =
          run("input float32; input float32; constant float32 0.5; mul float32 %0 %2; "
              "lt bool %3 %1; where float32 %4 %0 %1; add float32 %5 %3; cast int64 %1; "
              "output %6; output %4; output %7; output %0; output %2",
              {x, y}, 5);
      for_each_index(shape, [&](const Dims& i, int64_t) {
        const bool less = x.at(i) / 2 < y.at(i);
        ASSERT_EQ(out[0].at(i), (less ? x : y).at(i) + x.at(i) / 2) << trial;
        ASSERT_EQ(out[1].at<uint8_t>(i), less);
        ASSERT_EQ(out[2].at<int64_t>(i), y.at(i));
        ASSERT_EQ(out[3].at(i), x.at(i));
        ASSERT_EQ(out[4].at(i), 0.5f);
      });
    }
  });
}

// Steps over six inputs, with the last number and two others as results.
std::string random_arithmetic(std::mt19937& random) {
  std::string text =
      "input float32; input float32; input float32; input float32; input bfloat16; "
      "input bool; cast float32 %4; constant float32 0.5";
  std::vector<int> numbers{0, 1, 2, 3, 6, 7};
  std::vector<int> conditions{5};
  int count = 8;
  const auto any = [&](const std::vector<int>& from) {
    return " %" + std::to_string(random() % 2 == 0 ? from.back() : from[random() % from.size()]);
  };
  const auto one_of = [&](std::initializer_list<const char*> names) {
    return std::string("; ") + names.begin()[random() % names.size()];
  };
  for (unsigned step = random() % 16; step-- > 0;) {
    const unsigned kind = random() % 10;
    if (kind == 0) text += one_of({"lt", "le"}) + " bool" + any(numbers) + any(numbers);
    if (kind == 1)
      text += one_of({"bit_and", "bit_or"}) + " bool" + any(conditions) + any(conditions);
    if (kind == 2) text += "; where float32" + any(conditions) + any(numbers) + any(numbers);
    if (kind == 3) {
      text += one_of({"cast bfloat16", "cast float16"}) + any(numbers);
      text += "; cast float32 %" + std::to_string(count++);
    }
    if (kind == 4)
      text += one_of({"neg", "sigmoid", "gelu", "gelu_slope", "gelu_tanh", "gelu_tanh_slope"}) +
              " float32" + any(numbers);
    if (kind > 4)
      text += one_of({"add", "sub", "mul", "div", "max", "min"}) + " float32" + any(numbers) +
              any(numbers);
    (kind < 2 ? conditions : numbers).push_back(count++);
  }
  return text + "; cast bfloat16" + any(numbers) + "; output" + any(numbers) + "; output" +
         any(numbers) + "; output %" + std::to_string(count);
}

TEST(Pointwise, AChainGivesWhatTheStepsGive) {
  on_every_target([] {
    std::mt19937 random(3);
    for (int trial = 0; trial < 300; ++trial) {
      const int64_t rows = 1 + random() % 18;
      const int64_t columns = std::array{8, 16, 32, 48, 64, 128, 261}[random() % 7];
      const Dims shape{rows, columns};
      const Array x = Array::random(shape, random());
      x.at({0, 0}) = NAN;
      const auto narrow = run(
          "input float32; cast bfloat16 %0; neg float32 %0; lt bool %0 %2; output %1; output %3",
          {Array::random(shape, random())}, 2);
      const Inputs inputs{x,
                          Array::random({columns}, random()),
                          Array::random({rows, 1}, random()),
                          Array::random({rows, columns + 3}, random()).narrowed(1, 1, columns),
                          narrow[0],
                          narrow[1]};
      const std::string program = random_arithmetic(random);
      const auto chained = run(program, inputs, 3);
      // No chain has integers.
      const auto stepped = run(program + "; constant int8 0", inputs, 3);
      for_each_index(shape, [&](const Dims& i, int64_t) {
        for (int k = 0; k < 2; ++k) {
          if (!std::isnan(stepped[k].at(i)) || !std::isnan(chained[k].at(i))) {
            ASSERT_EQ(chained[k].at(i), stepped[k].at(i)) << program;
          }
        }
        const auto unsigned_nan = [](uint16_t bits) {
          return (bits & 0x7FFF) > 0x7F80 ? 0x7FFF : bits;
        };
        ASSERT_EQ(unsigned_nan(chained[2].at<uint16_t>(i)),
                  unsigned_nan(stepped[2].at<uint16_t>(i)))
            << program;
      });
    }
  });
}

TEST(Pointwise, JoinsPartsAndDrawsByPosition) {
  on_every_target([] {
    const Array x = Array::random({5, 3, 21}, 1);
    const auto out =
        run("input float32; input int64; uniform float32 %1 2 0; dropout float32 %1 0.25 0 1 2; "
            "mul float32 %0 %3; concat 1 %2 %4",
            {x, Array::of<int64_t>(DType::int64, {}, {-7})});
    ASSERT_EQ(out[0].shape, (Dims{5, 6, 21}));
    const random::Stream stream(-7);
    for_each_index(x.shape, [&](const Dims& i, int64_t position) {
      ASSERT_EQ(out[0].at(i), stream.uniform(i[2] * 5 + i[0]));
      const float factor = stream.uniform(position) >= 0.25f ? 4.0f / 3 : 0;
      ASSERT_EQ(out[0].at({i[0], i[1] + 3, i[2]}), x.at(i) * factor);
    });
  });
}

TEST(Pointwise, AnEpilogueMayOverwriteAnInputThatIsReadLater) {
  std::vector<float> tile(600, 3);
  std::vector<float> other(600);
  const kernels::Rectangle windows[] = {rectangle_at(tile.data(), 300),
                                        rectangle_at(tile.data(), 300),
                                        rectangle_at(other.data(), 300)};
  Program("input float32; neg float32 %0; mul float32 %0 %1; output %1; output %2")
      .run(2, 300, windows);
  EXPECT_EQ(tile, std::vector<float>(600, -3));
  EXPECT_EQ(other, std::vector<float>(600, -9));
}

TEST(Pointwise, HoldsAsManyLiveValuesAsAProgramMayHave) {
  std::string program = "input float64";
  for (int i = 0; i < 127; ++i) program += "; neg float64 %" + std::to_string(i);
  for (int i = 0; i < 127; ++i) {
    program += "; add float64 %" + std::to_string(127 + i) + " %" + std::to_string(i);
  }
  const auto out = run(program + "; cast float32 %253; output %255",
                       {Array::of(DType::float64, {99}, std::vector<double>(99, 2))});
  for (int64_t i = 0; i < 99; ++i) ASSERT_EQ(out[0].at({i}), -2);
}

TEST(Pointwise, SixteenBitFloatsRoundToTheNearestEvenNumber) {
  std::vector<uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  on_every_target([&] {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      const std::string name(name_of(dtype));
      const uint16_t infinity = dtype == DType::float16 ? 0x7C00 : 0x7F80;
      const Array wide = run("input " + name + "; cast float32 %0; output %1",
                             {Array::of(dtype, {1 << 16}, all)})[0];
      const float* exact = wide.as<float>();
      ASSERT_EQ(exact[1], dtype == DType::float16 ? 0x1p-24f : 0x1p-133f);
      ASSERT_EQ(exact[infinity], INFINITY);
      ASSERT_TRUE(std::isnan(exact[infinity + 1]));
      std::vector<float> given{3.4e38f, -INFINITY};
      std::vector<uint16_t> wanted{infinity, static_cast<uint16_t>(infinity | 0x8000)};
      for (uint16_t i = 0; i + 1 < infinity; ++i) {
        const float middle = exact[i] + (exact[i + 1] - exact[i]) / 2;
        given.insert(given.end(), {exact[i], std::nextafter(middle, 0.0f), middle,
                                   std::nextafter(middle, INFINITY)});
        wanted.insert(wanted.end(), {i, i, uint16_t(i + i % 2), uint16_t(i + 1)});
      }
      given.push_back(std::bit_cast<float>(0x7F800001));
      const auto count = static_cast<int64_t>(given.size());
      const Array narrow = run("input float32; cast " + name + " %0; output %1",
                               {Array::of(DType::float32, {count}, given)})[0];
      for (int64_t i = 0; i + 1 < count; ++i)
        ASSERT_EQ(narrow.at<uint16_t>({i}), wanted[i]) << name << " " << given[i];
      EXPECT_GT(narrow.at<uint16_t>({count - 1}) & 0x7FFF, infinity);
    }
  });
}

TEST(Pointwise, IntegerDivisionNeverTraps) {
  const auto number = [](int64_t x) { return Array::of<int64_t>(DType::int64, {}, {x}); };
  for (const std::string op : {"div", "floor_div", "fmod", "remainder"}) {
    const std::string program = "input int64; input int64; " + op + " int64 %0 %1; output %2";
    EXPECT_EQ(run(program, {number(INT64_MIN), number(-1)})[0].at<int64_t>({}),
              op.ends_with("div") ? INT64_MIN : 0);
    EXPECT_THROW(run(program, {number(1), number(0)}), std::invalid_argument);
  }
}

TEST(Pointwise, RefusesMalformedPrograms) {
  for (const char* text :
       {"", "input float32", "input float33; output %0", "input float32; output %1",
        "input float32; output 0", "input float32; neg float32 %1; output %1",
        "input float32; add float32 %0; output %1", "input float32; neg float32 %0 %0; output %1",
        "input int32; exp int32 %0; output %1", "input float32; lt float32 %0 %0; output %1",
        "input float32; where float32 %0 %0 %0; output %1", "constant int64 1.5; output %0",
        "input float32; input float64; add float64 %0 %1; output %2",
        "input float32; uniform float32 %0; output %1",
        "input int64; dropout float32 %0 nan; output %1",
        "input int64; uniform float32 %0 0 0; output %1", "input bool; concat -1 %0 %0",
        "input bool; input int8; concat 0 %0 %1", "input bool; blend bool %0; output %1"}) {
    EXPECT_THROW(Program{text}, std::invalid_argument) << text;
  }
  const std::string sum = "input float32; input float32; add float32 %0 %1; output %2";
  EXPECT_THROW(run(sum, {Array::random({2}, 1)}), std::invalid_argument);
  EXPECT_THROW(run(sum, {Array::random({2}, 1), Array::random({3}, 1)}), std::invalid_argument);
  EXPECT_THROW(run(sum, {Array::random({}, 1), Array::empty(DType::int8, {})}),
               std::invalid_argument);
}

TEST(Copies, ConcatAndCopyIntoTakeAnyStridesAndWidth) {
  on_every_target([] {
    std::mt19937 random(2);
    for (int trial = 0; trial < 200; ++trial) {
      const DType dtype =
          std::array{DType::uint8, DType::int16, DType::int32, DType::int64}[trial % 4];
      const Dims shape = random_shape(random);
      const Array x = random_view(dtype, shape, random);
      const Array y = random_view(dtype, shape, random, false);
      if (!shape.empty()) {
        const int axis = static_cast<int>(random() % shape.size());
        const Array joined = run_kernel("Concat", {{"axis", axis}}, {x, y})[0];
        const Array second = joined.narrowed(axis, shape[axis], shape[axis]);
        for_each_index(shape, [&](const Dims& i, int64_t) {
          ASSERT_EQ(bytes_at(joined, i) + bytes_at(second, i), bytes_at(x, i) + bytes_at(y, i));
        });
      }
      run_kernel("CopyInto", {}, {y, x});
      for_each_index(shape,
                     [&](const Dims& i, int64_t) { ASSERT_EQ(bytes_at(y, i), bytes_at(x, i)); });
    }
  });
}

TEST(Copies, CopyIntoReadsOverlappingValuesFirst) {
  const Array x = Array::of<float>(DType::float32, {2, 2}, {1, 2, 3, 4});
  run_kernel("CopyInto", {}, {x, x.permuted({1, 0})});
  EXPECT_EQ(std::vector(x.as<float>(), x.as<float>() + 4), (std::vector<float>{1, 3, 2, 4}));
}

}  // namespace
}  // namespace ortbridge::testing
