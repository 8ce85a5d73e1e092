// The text form, the verifier and the declarations.
#include "ir/text.h"

#include <gtest/gtest.h>

#include <set>

#include "ir/verifier.h"
#include "ops/control/region.h"

namespace ortbridge {
namespace {

constexpr const char* kEverything = R"(target cuda native bfloat16
symbol s0 >= 2
symbol u0 >= 0
input %x: float32[s0, 3]
input %w: float32[3, 4] frozen
%0: float32[s0, 4] = ortbridge.Gemm(%x, %w, _) alpha=0.1 label="a \"b\" \\"
%1: float32[s0, 4] = pointwise.add(%0, float32[4]{0.1, -inf, nan, -0})
%2: float32[floor_div(s0, 2), 4] = view.slice(%1) axis=0 start=[max(0, s0-9)] step=1
%3: float32[s0, 3] = ortbridge.CopyInto(%x, float32[]{1}) effect in_place after(%1)
%4: int64[2, u0] = NonZero(%2)
%5: int64[1] = Shape(%4) start=1
%6: float32[3, 4] = Loop(int64[]{-9223372036854775807}, bool[]{1}, %w) {
  target cpu standard
  input %index: int64[]
  input %goes_on: bool[]
  input %state: float32[3, 4]
  %0: float32[3, 4] = pointwise.neg(%state)
  return %goes_on, %0
}
bind u0 = %5
return %4, %6
)";

TEST(Text, ParsesBackToItself) {
  const auto graph = parse_graph(kEverything);
  verify(*graph);
  EXPECT_EQ(to_string(*graph), kEverything);
}

constexpr const char* kBranches = R"(target cpu native
input %c: bool[]
input %x: float32[3]
input %y: float32[n]
%0: int64[1] = sizes() sizes=[n]
%1: int64[] = view.reshape(%0)
%2: float32[3] = If(%c, %x, %1) symbols=[n] {
  target cpu native
  input %operand_0: float32[3]
  input %size_0: int64[]
  %0: int64[1] = sizes() sizes=[n]
  %1: int64[] = view.reshape(%0)
  %2: float32[] = pointwise.cast(%1)
  %3: float32[3] = pointwise.mul(%operand_0, %2)
  return %3
} {
  target cpu native
  input %operand_0: float32[3]
  input %size_0: int64[]
  return %operand_0
}
return %2
)";

TEST(Text, HoldsTheBranchesThatTheBuilderMakes) {
  Graph graph{Target{}};
  Builder b(graph);
  const Value condition = graph.add_input("c", {DType::boolean, {}});
  const Value x = graph.add_input("x", {DType::float32, {3}});
  const Size n =
      graph.add_input("y", {DType::float32, {Size::symbol("n", Size::kUnbounded)}}).size(0);
  graph.set_outputs(branch(
      b, condition, {x}, {x.type()}, [&](Builder&, const Values& in) { return Values{in[0] * n}; },
      [](Builder&, const Values& in) { return in; }));
  verify(graph);
  EXPECT_EQ(to_string(graph), kBranches);
  EXPECT_EQ(to_string(*parse_graph(kBranches)), kBranches);
}

TEST(Text, ASizeKeepsItsValue) {
  const Size n = Size::symbol("n", Size::kUnbounded), m = Size::symbol("trunc(0.5*n)", 1);
  const Bindings bindings{{"n", -7}, {"trunc(0.5*n)", 3}};
  for (const Size& size :
       {n * m * -3 - 4, mod(n - 1, m), less(n, m) - max(n, 0), ceil_div(-n, 2)}) {
    EXPECT_EQ(parse_size(to_text(size)).evaluate(bindings), size.evaluate(bindings)) << size.text();
  }
}

std::string fault_of(const std::string& line) {
  try {
    verify(*parse_graph("target cpu native\ninput %x: float32[2, 3]\n" + line + "\nreturn %0\n"));
  } catch (const std::logic_error& error) {
    return error.what();
  }
  return "none";
}

TEST(Verifier, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {"%0: float32[2, 3] = pointwise.neg(%x)", "none"},
      {"%0: float32[2, 3] = ortbridge.Gem(%x)", "line 3: ortbridge.Gem is not declared"},
      {"%0: float32[2, 3] = ortbridge.Softmax(%x) axis=1", "has no attribute axis"},
      {"%0: float32[2, 3] = ortbridge.Softmax(%y)", "%y is not defined"},
      {"%0: float32[2, 3] = ortbridge.Gemm(%x)", "the operand b is missing"},
      {"%0: float32[2, 3] = ortbridge.Softmax(%x, %x)", "too many operands"},
      {"%0: float32[2, 3] = ortbridge.CopyInto(%x, %x)", "in_place"},
      {"%0: float32[2, 3] = view.transpose(%x) perm=[1, 0]", "cannot give"},
      {"%0: float32[7] = view.reshape(%x)", "cannot give"},
      {"%0: float32[2, 2] = view.slice(%x) axis=1 start=[2] step=1", "cannot give"},
      {"%0: float32[2, 3] = pointwise.add(%x, int64[]{1})", "share a dtype"},
      {"%0: float32[2, 3] = pointwise.add(%x, float32[3]{1})", "do not fill"},
      {"%0: float32[2, 3] = Loop(%x)", "region"},
  };
  for (const auto& [line, words] : cases) {
    EXPECT_NE(fault_of(line).find(words), std::string::npos) << line << ": " << fault_of(line);
  }
}

TEST(Verifier, NamesWhatIsWrongWithBranches) {
  const auto side = [](const std::string& type, const std::string& line = "") {
    return " {\ntarget cpu native\ninput %a: " + type + "\n" + line + "\nreturn %a\n}";
  };
  const std::string head = "%0: float32[2, 3] = If(bool[]{1}, %x)", good = side("float32[2, 3]");
  const std::string checks = "%t: bool[0] = ortbridge.Assert(bool[]{0}) effect";
  const std::pair<std::string, const char*> cases[] = {
      {head + good + good, "none"},
      {head + good, "two regions"},
      {"%0: float32[2, 3] = If(%x, %x)" + good + good, "condition"},
      {head + good + side("float32[3, 2]"), "each operand's type"},
      {"%0: int64[2, 3] = If(bool[]{1}, %x)" + good + good, "each result's type"},
      {head + " symbols=[n]" + good + good, "each symbol"},
      {head + good + side("float32[2, 3]", checks), "must be an effect"},
      {head + good + side("float32[2, 3]", "%b: float32[7] = view.reshape(%a) effect"),
       "cannot give"},
  };
  for (const auto& [line, words] : cases) {
    EXPECT_NE(fault_of(line).find(words), std::string::npos) << line << ": " << fault_of(line);
  }
}

TEST(Verifier, RefusesAnAttributeOfAnotherOperatorOrKind) {
  for (const Attributes& attributes : {Attributes{{"axis", 1}}, Attributes{{"safe", 1.0}}}) {
    Graph graph{Target{}};
    const Value x = graph.add_input("x", {DType::float32, {2}});
    graph.add_output(graph.add("ortbridge.Softmax", {x}, {x.type()}, attributes).output());
    EXPECT_THROW(verify(graph), std::logic_error);
  }
}

TEST(Schema, DeclaresEachNameOnce) {
  std::set<std::string_view> names;
  for (const auto list : schema::kLists) {
    for (const schema::Operator& op : list) EXPECT_TRUE(names.insert(op.name).second) << op.name;
  }
}

}  // namespace
}  // namespace ortbridge
