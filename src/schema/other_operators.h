// What a graph may hold besides our operators: the IR's own nodes, and those of ONNX and ONNX
// Runtime, with the attributes that we set.
#pragma once

#include "schema/declaration.h"
#include "schema/primitives.h"

namespace ortbridge::schema {

// Any node may have these. `label` goes into its name in the model. A kernel with `progress` tells
// that number to its caller when it has run. The others are for a GPU.
inline constexpr Operator kAnyNode{.attributes = {text("label"), integer("progress"),
                                                  integer("needs_order"), sizes("numbers"),
                                                  integer("sizes_vary")}};

constexpr Operator primitive(std::string_view name, int operands) {
  return {name, Home::compiler, operands == 1 ? "x" : operands == 2 ? "x y" : "x y z", "result"};
}

constexpr Operator other(std::string_view name,
                         const std::array<Attribute, Operator::kMostAttributes>& attributes = {}) {
  return {.name = name, .home = Home::foreign, .attributes = attributes};
}

inline constexpr Operator kOthers[] = {
    // Its shape is constant.
    {"Constant", Home::compiler, "", "tensor", {text("bytes")}},
    // An int64 tensor of symbolic sizes.
    {"sizes", Home::compiler, "", "tensor", {sizes("sizes")}},
    {"view.transpose", Home::compiler, "x", "view", {integers("perm")}},
    // These two, to the result's shape.
    {"view.reshape", Home::compiler, "x", "view"},
    {"view.expand", Home::compiler, "x", "view"},
    {"view.slice", Home::compiler, "x", "view", {integer("axis"), sizes("start"), integer("step")}},
    // Over the dense elements of x.
    {"view.strided", Home::compiler, "x", "view", {sizes("offset"), sizes("strides")}},
    // Reads a graph's outputs. Those from `first_free` on may have any strides.
    {"return", Home::compiler, "outputs...", "", {integer("first_free")}},
    // Stands in for a value while a pass weighs a choice.
    {"trial", Home::compiler, "", "tensor"},
#define ORTBRIDGE_ENTRY(name, operands, ...) primitive("pointwise." #name, operands),
    ORTBRIDGE_PRIMITIVES(ORTBRIDGE_ENTRY)
#undef ORTBRIDGE_ENTRY
    // For a GPU: a random number, and an index that is known to be in range.
    {"pointwise.uniform", Home::compiler, "any...", "result"},
    {"pointwise.checked", Home::compiler, "any...", "result"},
    // clang-format off
    other("Abs"), other("Acos"), other("Acosh"), other("Add"),
    other("And"), other("Asin"), other("Asinh"), other("Atan"),
    other("Atanh"), other("BitwiseAnd"), other("BitwiseNot"), other("BitwiseOr"),
    other("BitwiseXor"), other("Ceil"), other("Clip"), other("Cos"),
    other("Cosh"), other("CumSum"), other("Div"), other("Dropout"),
    other("Equal"), other("Erf"), other("Exp"), other("Expand"),
    other("Floor"), other("GatherND"), other("Greater"), other("Identity"),
    other("Less"), other("LessOrEqual"), other("Log"), other("LogSoftmax"),
    other("DFT"), other("MatMul"), other("Max"), other("Min"),
    other("Mul"), other("Neg"), other("NonZero"), other("Not"),
    other("Or"), other("Pow"), other("Range"), other("Reciprocal"),
    other("ReduceL1"), other("ReduceMax"), other("ReduceMean"), other("ReduceMin"),
    other("ReduceProd"), other("ReduceSum"), other("Relu"), other("Round"),
    other("Sigmoid"), other("Sin"), other("Sinh"), other("Slice"),
    other("Softmax"), other("Sqrt"), other("Sub"), other("Tan"),
    other("Tanh"), other("Where"), other("Xor"),
    // clang-format on
    other("ArgMax", {integer("axis")}),
    other("ArgMin", {integer("axis")}),
    other("AveragePool", {integers("strides"), integers("dilations"), integers("pads"),
                          integers("kernel_shape"), integer("count_include_pad")}),
    other("Cast", {integer("to")}),
    other("Compress", {integer("axis")}),
    other("Concat", {integer("axis")}),
    other("Conv", {integers("kernel_shape"), integers("strides"), integers("dilations"),
                   integers("pads"), integer("group")}),
    other("ConvTranspose", {integers("strides"), integers("dilations"), integers("pads"),
                            integer("group"), integers("output_padding")}),
    // Any node that a user's lowering asks for. `type` may start with a domain, and `attributes`
    // is what onnx::encode_attributes gives, in hexadecimal.
    other("Custom", {text("type"), text("attributes")}),
    other("DequantizeLinear", {integer("axis"), integer("block_size")}),
    other("Gather", {integer("axis")}),
    other("GatherElements", {integer("axis")}),
    other("Gelu", {text("approximate")}),
    other("Gemm", {real("alpha"), integer("transA"), integer("transB")}),
    other("GridSample", {text("mode"), text("padding_mode"), integer("align_corners")}),
    other("GRU", {integer("hidden_size"), text("direction"), integer("linear_before_reset")}),
    // Each of its two regions has an input for each operand. The last operands are the values of
    // `symbols`, as int64 of rank 0.
    {"If", Home::foreign, "condition operands...", "results...", {sizes("symbols")}},
    other("LayerNormalization", {real("epsilon")}),
    // The last `captured` operands of Loop and Scan are not ONNX's: the body reads them in each
    // step. They end in the values of `symbols`.
    other("Loop", {integer("captured"), sizes("symbols")}),
    other("LSTM", {integer("hidden_size"), text("direction")}),
    other("MaxPool", {integers("strides"), integers("dilations"), integers("pads"),
                      integers("kernel_shape"), integer("ceil_mode")}),
    other("Mod", {integer("fmod")}),
    other("Pad", {text("mode")}),
    other("QuantizeLinear", {integer("axis")}),
    other("Reshape", {integer("allowzero")}),
    other("Resize", {text("mode"), text("coordinate_transformation_mode"), text("nearest_mode")}),
    other("RNN", {integer("hidden_size"), text("direction")}),
    other("Scan", {integer("num_scan_inputs"), integer("captured"), sizes("symbols")}),
    other("ScatterElements", {integer("axis"), text("reduction")}),
    other("Shape", {integer("start"), integer("end")}),
    other("TopK", {integer("largest")}),
    other("Transpose", {integers("perm")}),
    other("Trilu", {integer("upper")}),
    other("Unique", {integer("axis"), integer("sorted")}),
    other("com.microsoft.DynamicTimeWarping"),
    other("com.microsoft.FastGelu"),
    other("com.microsoft.Gelu"),
    other("com.microsoft.Inverse"),
    other("com.microsoft.GridSample",
          {text("mode"), text("padding_mode"), integer("align_corners")}),
    other("com.microsoft.MatMulNBits", {integer("K"), integer("N"), integer("bits"),
                                        integer("block_size"), integer("accuracy_level")}),
    other("com.microsoft.MultiHeadAttention", {integer("num_heads"), real("scale")}),
    other("com.microsoft.SkipSimplifiedLayerNormalization", {real("epsilon")}),
    other("com.microsoft.Trilu", {integer("upper")}),
    other("com.microsoft.UnfoldTensor", {integer("dim"), integer("size"), integer("step")}),
    other("com.microsoft.OrderedAllReduce", {text("group"), text("reduce_op"), integer("root"),
                                             integer("group_size"), integer("axis")}),
    other("com.microsoft.AllGather", {text("group"), text("reduce_op"), integer("root"),
                                      integer("group_size"), integer("axis")}),
    other("com.microsoft.ReduceScatter", {text("group"), text("reduce_op"), integer("root"),
                                          integer("group_size"), integer("axis")}),
    other("com.microsoft.AllToAll", {text("group"), text("reduce_op"), integer("root"),
                                     integer("group_size"), integer("axis")}),
    other("com.microsoft.Broadcast", {text("group"), text("reduce_op"), integer("root"),
                                      integer("group_size"), integer("axis")}),
};

}  // namespace ortbridge::schema
