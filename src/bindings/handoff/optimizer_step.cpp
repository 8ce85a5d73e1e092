#include "bindings/handoff/optimizer_step.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace ortbridge::runtime {
namespace {

std::vector<PyObject*> items_of_tuple(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) throw std::invalid_argument("ortbridge: expected a tuple of tensors");
  return items_of(tuple);
}

// Whether the elements fill one stretch of memory, in any order of the axes.
bool fills_a_stretch(const TensorView& view) {
  if (view.is_dense()) return true;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t d = 0; d < view.sizes.size(); ++d) {
    if (view.sizes[d] != 1) axes.emplace_back(view.strides[d], view.sizes[d]);
  }
  std::ranges::sort(axes);
  int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

std::optional<TensorView> plain_floats(PyObject* tensor) {
  const TensorView view = view_tensor(tensor);
  const bool is_plain = view.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT &&
                        view.device.device_type == kDLCPU && fills_a_stretch(view) &&
                        !is_lazy(tensor, view.type);
  return is_plain ? std::optional(view) : std::nullopt;
}

bool lie_alike(const TensorView& a, const TensorView& b) {
  if (!std::ranges::equal(a.sizes, b.sizes)) return false;
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.sizes[d] != 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

struct Row {
  kernels::AdamTensors tensors;
  float* counter = nullptr;
};

std::optional<Row> read_row(PyObject* tuple) {
  const std::vector<PyObject*> items = items_of_tuple(tuple);
  if (items.size() != 5 && items.size() != 6) {
    throw std::invalid_argument("ortbridge: a row of Adam's step has 5 or 6 items");
  }
  Row row;
  if (is_tensor(items[0])) {
    const auto counter = plain_floats(items[0]);
    if (!counter || counter->numel() != 1) return std::nullopt;
    row.counter = static_cast<float*>(counter->data);
  } else {
    row.tensors.step = PyFloat_AsDouble(items[0]);
    if (PyErr_Occurred() != nullptr) throw PythonError();
  }
  const auto gradient = plain_floats(items[1]);
  if (!gradient) return std::nullopt;
  row.tensors.count = gradient->numel();
  row.tensors.gradient = static_cast<const float*>(gradient->data);
  float** const written[] = {&row.tensors.parameter, &row.tensors.mean, &row.tensors.square,
                             &row.tensors.largest_square};
  for (size_t i = 2; i < items.size(); ++i) {
    const auto view = plain_floats(items[i]);
    if (!view || !lie_alike(*view, *gradient)) return std::nullopt;
    *written[i - 2] = static_cast<float*>(view->data);
  }
  return row;
}

// As with a parameter that is listed twice. Then the order of the updates matters.
bool writes_shared_memory(const std::vector<Row>& rows) {
  struct Stretch {
    uintptr_t begin, end;
    bool is_written;
  };
  std::vector<Stretch> stretches;
  for (const auto& [tensors, counter] : rows) {
    const auto add = [&](const float* data, bool is_written) {
      if (data == nullptr || tensors.count == 0) return;
      const auto begin = reinterpret_cast<uintptr_t>(data);
      stretches.push_back({begin, begin + tensors.count * sizeof(float), is_written});
    };
    add(tensors.gradient, false);
    for (float* data : {tensors.parameter, tensors.mean, tensors.square, tensors.largest_square}) {
      add(data, true);
    }
  }
  std::ranges::sort(stretches, {}, &Stretch::begin);
  uintptr_t used_until = 0, written_until = 0;
  for (const auto& [begin, end, is_written] : stretches) {
    if (begin < (is_written ? used_until : written_until)) return true;
    used_until = std::max(used_until, end);
    if (is_written) written_until = end;
  }
  return false;
}

}  // namespace

std::vector<size_t> adam_step(const kernels::AdamSettings& settings, PyObject* rows,
                              const ort_ops::OpenMpThreads& threads) {
  const std::vector<PyObject*> items = items_of_tuple(rows);
  std::vector<Row> taken;
  std::vector<size_t> left;
  for (size_t i = 0; i < items.size(); ++i) {
    if (const auto row = read_row(items[i])) {
      taken.push_back(*row);
    } else {
      left.push_back(i);
    }
  }
  if (writes_shared_memory(taken)) {
    left.resize(items.size());
    std::iota(left.begin(), left.end(), 0);
    return left;
  }
  std::vector<kernels::AdamTensors> tensors;
  for (Row& row : taken) {
    if (row.counter != nullptr) row.tensors.step = ++*row.counter;
    tensors.push_back(row.tensors);
  }
  const ReleasedGil released;
  ort_ops::adam_step(settings, tensors, threads);
  return left;
}

std::pair<double, std::vector<size_t>> sum_of_squares(PyObject* tensors,
                                                      const ort_ops::OpenMpThreads& threads) {
  const std::vector<PyObject*> items = items_of_tuple(tensors);
  std::vector<std::span<const float>> taken;
  std::vector<size_t> left;
  for (size_t i = 0; i < items.size(); ++i) {
    if (const auto view = plain_floats(items[i])) {
      taken.emplace_back(static_cast<const float*>(view->data), view->numel());
    } else {
      left.push_back(i);
    }
  }
  const ReleasedGil released;
  return {ort_ops::sum_of_squares(taken, threads), left};
}

}  // namespace ortbridge::runtime
