// What our operators have in common: any number of inputs and outputs, of any types.
#pragma once

#include <onnxruntime_c_api.h>

#include "ort_ops/core/library.h"
#include "schema/view_table.h"

namespace ortbridge::ort_ops {

struct VariadicOp : OrtCustomOp {
  // With `in_place`, output 0 is the buffer of input 1.
  explicit VariadicOp(bool in_place) : OrtCustomOp{} {
    version = kApiVersion;
    GetInputTypeCount = GetOutputTypeCount = [](const OrtCustomOp*) { return size_t{1}; };
    GetInputType = GetOutputType = [](const OrtCustomOp*, size_t) {
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicInputHomogeneity =
        GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return kDomainVersion; };
    // Output types come from the model's value_info. Without this function ONNX Runtime would
    // guess them from the inputs.
    InferOutputShapeFn = [](const OrtCustomOp*, OrtShapeInferContext*) -> OrtStatus* {
      return nullptr;
    };
    if (!in_place) return;
    GetAliasMap = [](int** inputs, int** outputs) {
      static int first_operand = 1;
      static int first_output = 0;
      *inputs = &first_operand;
      *outputs = &first_output;
      return size_t{1};
    };
    ReleaseAliasMap = [](int*, int*) {};
  }
};

}  // namespace ortbridge::ort_ops
