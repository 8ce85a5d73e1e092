// Compiles a whole ATen graph into one ONNX model that holds its weights.
#pragma once

#include <memory>

#include "onnx/writer.h"
#include "passes/quantize/quantize.h"
#include "plan/partition.h"

namespace ortbridge::plan {

// The nodes that keep the graph from being exported.
std::vector<Refusal> export_refusals(const aten::Graph& graph, const Target& target);

class Export {
 public:
  // What the model stores: a frozen input of the ATen graph, or something worked out from those.
  struct Weight {
    std::string name;
    uint64_t bytes = 0;
    // The frozen inputs that it is made from, by name.
    std::vector<std::string> sources;
    // A model that takes `sources` and gives the weight. If empty, the weight is its one source.
    // Each weight has its own, so that only one has to be in memory at a time.
    std::string recipe;
    // Where it goes in the external file, if it does.
    std::optional<uint64_t> offset;
  };

  // The model's inputs are those of `source` that are not frozen. All tensors are taken as dense.
  // A model of more than `largest_model` bytes gets an external file for its weights.
  Export(const aten::Graph& source, const Target& target,
         const std::vector<std::string>& input_names, const std::vector<std::string>& output_names,
         std::map<std::string, std::string> size_names, uint64_t largest_model,
         const Quantization& quantization);

  const std::vector<Weight>& weights() const { return weights_; }
  const std::vector<LayerOutcome>& layers() const { return layers_; }
  // See onnx::write_model_in_pieces. `external_file` is relative to the model's folder.
  std::vector<std::string> pieces(const std::string& external_file) const;

 private:
  void collect_weights(Graph* prologue, size_t prepared_from);
  void place_weights(uint64_t largest_model);

  std::unique_ptr<Graph> graph_;
  onnx::WriterSettings settings_;
  std::vector<Node*> order_;
  std::vector<Weight> weights_;
  std::vector<LayerOutcome> layers_;
  std::vector<onnx::StoredTensor> stored_;
};

}  // namespace ortbridge::plan
