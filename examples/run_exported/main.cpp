// Runs a file from ortbridge.export(..., ops="native"), with neither Python nor PyTorch.
//
//   run_exported MODEL.onnx libortbridge_ops.so SIZE... < input.txt
//
// The model takes one float32 tensor. Its sizes are the last arguments, and its values are read
// from standard input. The values of the first output are printed, one a line.
#include <onnxruntime_cxx_api.h>

#include <iomanip>
#include <iostream>
#include <iterator>
#include <span>
#include <string>
#include <vector>

namespace {

void run(const char* model, const char* ops_library, const std::vector<int64_t>& shape) {
  const Ort::Env environment(ORT_LOGGING_LEVEL_WARNING, "run_exported");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(ops_library);
  Ort::Session session(environment, model, options);

  std::vector<float> values(std::istream_iterator<float>(std::cin), {});
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor<float>(memory, values.data(), values.size(),
                                                     shape.data(), shape.size());
  const std::string input_name = session.GetInputNames().at(0);
  const std::string output_name = session.GetOutputNames().at(0);
  const char* input_names = input_name.c_str();
  const char* output_names = output_name.c_str();
  const auto outputs = session.Run(Ort::RunOptions(), &input_names, &input, 1, &output_names, 1);

  const size_t count = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  for (const float value : std::span(outputs[0].GetTensorData<float>(), count)) {
    std::cout << std::setprecision(9) << value << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: run_exported MODEL.onnx libortbridge_ops.so SIZE... < input.txt\n";
    return 2;
  }
  try {
    std::vector<int64_t> shape;
    for (const char* size : std::span(argv + 3, argv + argc)) shape.push_back(std::stoll(size));
    run(argv[1], argv[2], shape);
  } catch (const std::exception& error) {
    std::cerr << "run_exported: " << error.what() << '\n';
    return 1;
  }
}
