// Moves a Pointwise node into the Gemm or Conv whose product it reads, to run while that is in
// cache.
#include <algorithm>
#include <unordered_set>

#include "ir/window.h"
#include "ops/image/convolution.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// How many operands come before those of an epilogue, or 0 if the node cannot take one.
size_t own_operands(const Node& node) {
  if (node.has("epilogue")) return 0;
  if (node.is("ortbridge.Conv")) return conv::is_linear(node) ? conv::kEpilogueInputs : 0;
  return node.is("ortbridge.Gemm") && node.output().rank() == 2 ? 3 : 0;
}

// An epilogue sees an image as a matrix with a row for each pixel.
Shape matrix_shape(const Shape& shape) {
  return {product(Shape(shape.begin(), shape.end() - 1)), shape.back()};
}

class Fusion {
 public:
  explicit Fusion(Graph& graph) {
    for (const Node* node : graph.nodes()) {
      if (node->in_place) written_.insert(node->input(0).base().id());
    }
  }

  Values into_product(Builder& b, const Node& pointwise) const {
    Node* node = latest_product(pointwise);
    if (node == nullptr) return {};
    const Value product = node->output();
    ProgramDraft draft = ProgramDraft::of(b, pointwise);
    if (!draft.can_reshape() || ortbridge::product(draft.shape) != product.numel()) return {};

    int product_term = -1;
    draft.shape = matrix_shape(product.shape());
    for (int i = 0; i < draft.terms.size(); ++i) {
      Value& input = draft.terms[i].input;
      if (!input) continue;
      const Value base = input.base();
      if (base == product) {
        if (product_term >= 0 || !is_reshaped(input, product)) return {};
        product_term = i;
        input = b.reshape(product, draft.shape);
        continue;
      }
      // Only Pointwise draws a mask without storing it.
      if (base.made_by("ortbridge.Random") != nullptr) return {};
      input = b.reshape(input, draft.shape);
      if (needs_copy(input) || ViewChain(input).waits() ||
          (base.producer() && depends_on(*base.producer(), *node)))
        return {};
    }
    const bool keeps_product = std::ranges::any_of(
        readers_of(product), [&](const Reader& reader) { return reader.node != &pointwise; });
    if (keeps_product) draft.results.insert(draft.results.begin(), {{product_term}});

    Values outputs = with_epilogue(b, *node, *draft.emit(b)[0].producer());
    if (keeps_product) {
      b.graph().replace(product, b.reshape(outputs[0], product.shape()));
      outputs.erase(outputs.begin());
    }
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i] = b.reshape(outputs[i], pointwise.output(i).shape());
    return outputs;
  }

 private:
  static bool is_reshaped(Value view, Value base) {
    const Window window = window_of(view);
    return window.buffer == base && window.is_whole();
  }

  // A node that waited for the other operands might read a tensor after it has been overwritten.
  bool may_wait(const Node& node) const {
    return std::ranges::none_of(
        node.inputs, [&](Value input) { return input && written_.contains(input.base().id()); });
  }

  Node* latest_product(const Node& pointwise) const {
    Node* latest = nullptr;
    for (const Value input : pointwise.inputs) {
      Node* node = input.base().producer();
      if (node == nullptr || own_operands(*node) == 0) continue;
      if (may_wait(*node) && (latest == nullptr || node->position > latest->position))
        latest = node;
    }
    return latest;
  }

  static Values with_epilogue(Builder& b, const Node& node, const Node& epilogue) {
    Values inputs = node.inputs;
    inputs.resize(own_operands(node));
    Attributes attributes = node.attributes;
    attributes["epilogue"] = epilogue.text("program");
    for (int64_t i = 0; i < epilogue.inputs.size(); ++i) {
      if (epilogue.input(i).base() == node.output()) {
        attributes["product_input"] = i;
      } else {
        inputs.push_back(epilogue.input(i));
      }
    }
    b.graph().set_position(node.position);
    return b.graph().add(node.op, inputs, epilogue.output_types(), attributes).outputs;
  }

  std::unordered_set<int> written_;
};

}  // namespace

bool passes::fuse_epilogue(Graph& graph) {
  const Fusion fusion(graph);
  return rewrite_nodes(graph, kPointwiseOp, [&](Builder& b, const Node& pointwise) {
    return fusion.into_product(b, pointwise);
  });
}

}  // namespace ortbridge
