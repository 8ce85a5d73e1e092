// Decodes greedily from a language model that ortbridge.export wrote, with no Python.
//
//   decode MODEL.onnx COUNT < prompt.txt
//
// Reads the prompt's token numbers from standard input, and prints COUNT more, one a line.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace {

using Values = std::map<std::string, Ort::Value>;
constexpr std::string_view kPast = "past_key_values", kPresent = "present";

Ort::Value row_of(const std::vector<int64_t>& numbers) {
  const int64_t shape[] = {1, std::ssize(numbers)};
  auto row = Ort::Value::CreateTensor<int64_t>(Ort::AllocatorWithDefaultOptions(), shape, 2);
  std::ranges::copy(numbers, row.GetTensorMutableData<int64_t>());
  return row;
}

// Each layer's keys and values are [batch, heads, length, width].
Values empty_cache(const Ort::Session& session) {
  Values cache;
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!names[i].starts_with(kPast)) continue;
    const Ort::TypeInfo type = session.GetInputTypeInfo(i);
    const auto tensor = type.GetTensorTypeAndShapeInfo();
    const int64_t shape[] = {1, tensor.GetShape().at(1), 0, tensor.GetShape().at(3)};
    cache.emplace(names[i], Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape, 4,
                                                     tensor.GetElementType()));
  }
  return cache;
}

// Takes from `feeds` what the model asks for, and leaves there the cache for the next call.
Ort::Value logits_for(Ort::Session& session, Values& feeds) {
  const std::vector<std::string> inputs = session.GetInputNames(),
                                 outputs = session.GetOutputNames();
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> values;
  for (const std::string& name : inputs) {
    input_names.push_back(name.c_str());
    values.push_back(std::move(feeds.at(name)));
  }
  for (const std::string& name : outputs) output_names.push_back(name.c_str());
  auto results = session.Run(Ort::RunOptions(), input_names.data(), values.data(), values.size(),
                             output_names.data(), output_names.size());
  for (size_t i = 1; i < outputs.size(); ++i) {
    feeds.insert_or_assign(std::string(kPast) + outputs[i].substr(kPresent.size()),
                           std::move(results[i]));
  }
  return std::move(results[0]);
}

void decode(const char* model, std::vector<int64_t> tokens, int count) {
  const Ort::Env environment(ORT_LOGGING_LEVEL_WARNING, "decode");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(ORTBRIDGE_OPS_LIBRARY);
  Ort::Session session(environment, model, options);
  Values feeds = empty_cache(session);
  for (int64_t length = 0; count > 0; --count) {
    std::vector<int64_t> positions(tokens.size());
    std::iota(positions.begin(), positions.end(), length);
    length += std::ssize(tokens);
    feeds.insert_or_assign("input_ids", row_of(tokens));
    feeds.insert_or_assign("position_ids", row_of(positions));
    feeds.insert_or_assign("attention_mask", row_of(std::vector<int64_t>(length, 1)));
    const Ort::Value logits = logits_for(session, feeds);
    const auto shape = logits.GetTensorTypeAndShapeInfo();
    if (shape.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
      throw std::runtime_error("export the model in float32");
    const auto last = std::span(logits.GetTensorData<float>(), shape.GetElementCount())
                          .last(shape.GetShape().back());
    tokens = {std::ranges::max_element(last) - last.begin()};
    std::cout << tokens[0] << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<int64_t> prompt(std::istream_iterator<int64_t>(std::cin), {});
    if (argc != 3 || prompt.empty()) {
      std::cerr << "usage: decode MODEL.onnx COUNT < prompt.txt\n";
      return 2;
    }
    decode(argv[1], prompt, std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << "decode: " << error.what() << '\n';
    return 1;
  }
}
