#include "bindings/handoff/runner.h"

#include <algorithm>

#include "bindings/handoff/gpu.h"
#include "bindings/handoff/torch_calls.h"
#include "ir/window.h"
#include "ort_ops/core/progress.h"
#include "ort_ops/cuda/memory.h"
#include "runtime/arena.h"
#include "runtime/weight_store.h"

namespace ortbridge::runtime {

using plan::Feed;
using plan::Result;

// The memory of a fetch. It belongs to `tensor` if there is one, and otherwise to `owner`.
struct Runner::Buffer {
  void* data = nullptr;
  std::shared_ptr<void> owner;
  PyRef tensor;
};

struct Runner::Prepared {
  struct Weight {
    // Only compared. A weak reference would keep PyTorch from swapping the tensor.
    const PyObject* tensor;
    const void* data;
    int64_t version;
    bool operator==(const Weight&) const = default;
  };
  std::vector<Weight> weights;
  // Weak references, which drop the buffers before an address can come again.
  std::vector<PyRef> storages;
  std::shared_ptr<const std::vector<Buffer>> buffers;
};

namespace {

// Sizes or strides for one call.
class Numbers {
 public:
  Numbers(const Shape& shape, const Bindings& bindings) : count_(shape.size()) {
    for (size_t d = 0; d < count_; ++d) values_[d] = shape[d].evaluate(bindings);
  }
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator std::span<const int64_t>() const { return {values_, count_}; }

 private:
  int64_t values_[kMaxRank];
  size_t count_;
};

ElementType element_type_of(DType dtype) { return static_cast<ElementType>(dtype); }

std::string describe(std::span<const int64_t> sizes, ElementType type) {
  return name_of(type) + to_string(Shape(sizes.begin(), sizes.end()));
}

bool same_strides(const TensorView& view, std::span<const int64_t> strides) {
  for (size_t d = 0; d < strides.size(); ++d) {
    if (view.sizes[d] != 1 && view.strides[d] != strides[d]) return view.numel() == 0;
  }
  return true;
}

std::unique_ptr<Session> open(const std::string& bytes, const SessionSettings& settings) {
  if (bytes.empty()) return nullptr;
  const ReleasedGil released;
  return std::make_unique<Session>(bytes, settings);
}

}  // namespace

class Runner::Call {
 public:
  Call(const Runner& runner, std::span<PyObject*> arguments)
      : runner_(runner), executable_(runner.executable_), arguments_(arguments) {
    bindings_.reserve(executable_.symbols.size());
    for (const SymbolSource& source : executable_.symbols) {
      bindings_.emplace_back(source.symbol, (read(source) - source.shift) / source.scale);
    }
  }

  // With `fixed`, the inputs are those of an earlier call, and most are still right.
  void feed(const plan::Model& model, OrtValues& inputs, const std::vector<Buffer>* prepared,
            FixedFeeds* fixed = nullptr) {
    size_t count = 0;
    for (size_t i = 0; i < model.feeds.size() && executable_.target.has_cuda_kernels(); ++i) {
      if (model.feeds[i].from == Feed::From::sizes) count += model.feeds[i].type.shape.size();
    }
    sizes_.reserve(count + executable_.symbols.size());
    for (size_t i = 0; i < model.feeds.size(); ++i) {
      if (fixed != nullptr && is_as_fed(*fixed, i, prepared)) continue;
      const Feed& feed = model.feeds[i];
      const ElementType type = element_type_of(feed.type.dtype);
      if (feed.from == Feed::From::sizes) {
        const int64_t length[] = {std::ssize(feed.type.shape)};
        for (const Size& size : feed.type.shape) sizes_.push_back(size.evaluate(bindings_));
        inputs.set(i, {sizes_.data() + sizes_.size() - length[0], type, length});
        continue;
      }
      void* data = feed.from == Feed::From::prologue ? (*prepared)[feed.index].data
                                                     : memory_of(model.parameters[feed.index]);
      inputs.set(i, {data, type, Numbers(feed.type.shape, bindings_), {}, runner_.place_});
      if (fixed != nullptr) fixed->note_fed(i, data);
    }
  }

  std::vector<Buffer> run(const plan::Model& model, const Session& session,
                          const OrtValues& inputs) {
    if (executable_.target.has_cuda_kernels()) return run_cuda_operators(model, session, inputs);
    if (!runner_.tells_progress_) return run_session(model, session, inputs, false);
    // Below this there is too little to gain. Above it, the GIL is taken a bounded number of times.
    constexpr size_t kFewestBytes = size_t{2} << 20, kMostBatches = 16;
    std::vector<Spent> spent = spent_arguments(model);
    size_t bytes = 0;
    for (const Spent& argument : spent) bytes += argument.bytes;
    const bool drops = bytes >= kFewestBytes;
    if (!drops) spent.clear();
    Dropper dropper(std::move(spent), std::max(kFewestBytes / 2, bytes / kMostBatches));
    // Even with nothing to drop: this run may lie inside another, whose listener must not hear it.
    const ort_ops::ProgressListener listener([&](int nodes) { dropper.after(nodes); });
    return run_session(model, session, inputs, drops && !runner_.settings_.resizable_results);
  }

  PyRef results(std::vector<Buffer> buffers) {
    for (const auto& [symbol, fetch] : executable_.fetched_symbols) {
      const Buffer& buffer = buffers[fetch];
      bindings_.emplace_back(symbol, on_host() ? *static_cast<const int64_t*>(buffer.data)
                                               : item(buffer.tensor.get()));
    }
    PyRef list = owned(PyList_New(executable_.results.size()));
    for (size_t i = 0; i < executable_.results.size(); ++i) {
      const Result& result = executable_.results[i];
      PyList_SetItem(list.get(), i,
                     result.same_as >= 0 ? Py_NewRef(PyList_GetItem(list.get(), result.same_as))
                                         : make(result, buffers).release());
    }
    return list;
  }

 private:
  DLDevice device() const { return runner_.settings_.device; }
  bool on_host() const { return device().device_type == kDLCPU; }

  bool is_as_fed(const FixedFeeds& fixed, size_t i, const std::vector<Buffer>* prepared) const {
    const FixedFeeds::Entry& entry = fixed[i];
    if (entry.fed == nullptr) return false;
    if (entry.is_prepared) return (*prepared)[entry.index].data == entry.fed;
    PyObject* tensor = arguments_[entry.index];
    const TensorView view = view_tensor(tensor);
    return fixed.fits(entry, view) && !is_lazy(tensor, view.type);
  }

  std::vector<Spent> spent_arguments(const plan::Model& model) const {
    std::vector<Spent> spent;
    if (&model != &executable_.main) return spent;
    for (const Feed* feed : runner_.droppable_) {
      PyObject*& argument = arguments_[model.parameters[feed->index].argument];
      if (Py_REFCNT(argument) > 1) continue;
      size_t bytes = size_of(feed->type.dtype);
      for (const Size& size : feed->type.shape) bytes *= size.evaluate(bindings_);
      spent.push_back({feed->read_until, bytes, &argument});
    }
    return spent;
  }

  // With `late_results`, ONNX Runtime takes each from the arena when it is due, so that a gradient
  // gets the memory of the activations that were dropped before.
  std::vector<Buffer> run_session(const plan::Model& model, const Session& session,
                                  const OrtValues& inputs, bool late_results) {
    const auto comes_late = [&](size_t i) {
      return late_results || model.fetches[i].data_dependent;
    };
    OrtValues outputs(model.fetches.size());
    std::vector<Buffer> buffers(model.fetches.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (comes_late(i)) continue;
      const plan::Fetch& fetch = model.fetches[i];
      const Numbers sizes(fetch.type.shape, bindings_);
      TensorView view{nullptr, element_type_of(fetch.type.dtype), sizes, {}, device()};
      buffers[i] = allocate(view, &model == &executable_.main && !fetch.saved ? i : -1);
      view.data = buffers[i].data;
      outputs.set(i, view);
    }
    {
      const ReleasedGil released;
      session.run(inputs, outputs, device());
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (!comes_late(i)) continue;
      buffers[i].data = outputs.view(i).data;
      buffers[i].owner = outputs.take(i);
    }
    return buffers;
  }

  // Each operator makes its own results, so none takes memory before its time.
  std::vector<Buffer> run_cuda_operators(const plan::Model& model, const Session& session,
                                         const OrtValues& inputs) {
    OrtValues outputs(model.fetches.size());
    run_on_gpu(session, inputs, outputs, device(), runner_.place_, spent_arguments(model));
    std::vector<Buffer> buffers(model.fetches.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      const plan::Fetch& fetch = model.fetches[i];
      const TensorView view = outputs.view(i);
      const int base = &model == &executable_.main ? runner_.base_results_[i] : -1;
      const plan::Layout flat = base < 0 ? plan::Layout{{view.numel()}, {1}} : plan::Layout();
      const plan::Layout& layout = base < 0 ? flat : executable_.results[base].layout;
      const Numbers sizes(layout.sizes, bindings_), strides(layout.strides, bindings_);
      void* made = cuda::tensor_at(view.data);
      buffers[i].data = view.data;
      buffers[i].tensor = view.numel() == 0 ? empty_strided(sizes, strides, view.type, device())
                          : fetch.is_handle ? tensor_of(cuda::torch::share(made))
                                            : tensor_of(cuda::torch::alias(made, sizes, strides));
    }
    return buffers;
  }

  int64_t read(const SymbolSource& source) const {
    PyObject* argument = arguments_[source.value];
    if (source.part == SymbolSource::Part::integer) {
      const int64_t value = PyLong_AsLongLong(argument);
      if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
      return value;
    }
    const TensorView view = view_tensor(argument);
    if (source.axis >= view.sizes.size()) {
      throw std::invalid_argument("ortbridge: an argument has too few dimensions: " +
                                  describe(view.sizes, view.type));
    }
    return (source.part == SymbolSource::Part::size ? view.sizes : view.strides)[source.axis];
  }

  void* memory_of(const plan::Parameter& parameter) {
    PyObject* tensor = arguments_[parameter.argument];
    if (parameter.is_handle) return handles_.emplace_back(handle_of(tensor)).get();
    const TensorView view = view_tensor(tensor);
    const Numbers sizes(parameter.layout.sizes, bindings_);
    const Numbers strides(parameter.layout.strides, bindings_);
    const ElementType type = element_type_of(parameter.dtype);
    if (view.type != type || !std::ranges::equal(view.sizes, std::span<const int64_t>(sizes)) ||
        view.device.device_type != device().device_type ||
        (!on_host() && view.device.device_id != device().device_id)) [[unlikely]] {
      throw std::invalid_argument("ortbridge: the graph was compiled for " + parameter.name +
                                  " as " + describe(sizes, type) + ", but it came as " +
                                  describe(view.sizes, view.type) + " or on another device");
    }
    if (same_strides(view, strides) && !is_lazy(tensor, type)) [[likely]] {
      return view.data;
    }
    if (parameter.written) {
      throw std::invalid_argument("ortbridge: the graph writes " + parameter.name +
                                  ", which is lazily negated or has strides that it was not "
                                  "compiled for");
    }
    return view_tensor(copies_.emplace_back(copy_with_strides(tensor, sizes, strides)).get()).data;
  }

  // `visible` is the index of a fetch that the caller gets, or -1.
  Buffer allocate(TensorView view, int64_t visible) const {
    if (on_host() && (visible < 0 || !runner_.settings_.resizable_results)) {
      std::shared_ptr<void> owner = arena::allocate_shared(view.bytes());
      return {owner.get(), owner, nullptr};
    }
    PyRef tensor;
    if (const int base = visible < 0 ? -1 : runner_.base_results_[visible]; base >= 0) {
      const plan::Layout& layout = executable_.results[base].layout;
      tensor = empty_strided(Numbers(layout.sizes, bindings_), Numbers(layout.strides, bindings_),
                             view.type, device());
    } else {
      const int64_t count[] = {view.numel()};
      const int64_t one[] = {1};
      tensor = empty_strided(count, one, view.type, device());
    }
    void* data = view_tensor(tensor.get()).data;
    return {data, nullptr, std::move(tensor)};
  }

  PyRef make(const Result& result, std::vector<Buffer>& buffers) const {
    using enum Result::Kind;
    if (result.kind == none) return PyRef(Py_NewRef(Py_None));
    if (result.kind == argument) return PyRef(Py_NewRef(arguments_[result.index]));
    if (result.kind == integer)
      return owned(PyLong_FromLongLong(result.integer.evaluate(bindings_)));

    const Numbers sizes(result.layout.sizes, bindings_);
    const Numbers strides(result.layout.strides, bindings_);
    const int64_t offset = result.layout.offset.evaluate(bindings_);
    if (result.kind == view_of_argument) {
      PyObject* base = arguments_[result.index];
      return as_strided(base, sizes, strides, storage_offset(base) + offset);
    }
    Buffer& buffer = buffers[result.index];
    const plan::Fetch& fetch = executable_.main.fetches[result.index];
    const ElementType type = element_type_of(fetch.type.dtype);
    if (!buffer.tensor && fetch.saved) {
      return wrap_tensor(buffer.owner, {buffer.data, type, sizes, strides, device()}, offset);
    }
    const bool is_flat = fetch.saved && !executable_.target.has_cuda_kernels();
    const int place = is_flat ? -1 : runner_.base_results_[result.index];
    const Result* base = place < 0 ? nullptr : &executable_.results[place];
    if (!buffer.tensor) {
      const plan::Layout flat{base ? Shape() : Shape{product(fetch.type.shape)}};
      const plan::Layout& layout = base ? base->layout : flat;
      buffer.tensor =
          wrap_tensor(buffer.owner, {buffer.data, type, Numbers(layout.sizes, bindings_),
                                     Numbers(layout.strides, bindings_), device()});
    }
    if (base == &result) return PyRef(Py_NewRef(buffer.tensor.get()));
    return as_strided(buffer.tensor.get(), sizes, strides, offset);
  }

  const Runner& runner_;
  const plan::Executable& executable_;
  std::span<PyObject*> arguments_;
  Bindings bindings_;
  std::vector<PyRef> copies_;
  std::vector<cuda::torch::Handle> handles_;
  std::vector<int64_t> sizes_;
};

Runner::Runner(plan::Executable executable, const RunnerSettings& settings)
    : executable_(std::move(executable)),
      settings_(settings),
      place_(settings.device),
      base_results_(executable_.main.fetches.size(), -1) {
  settings_.session.cuda_operators = executable_.target.has_cuda_kernels();
  if (settings_.session.cuda_operators &&
      settings.session.providers.at(0).first == "CUDAExecutionProvider") {
    // Over a stand-in for the driver, PyTorch's tensors lie on the host.
    place_.device_type = kDLCUDA;
    const bool on_card = settings.device.device_type == kDLCUDA;
    share_torch_memory(place_.device_id, on_card ? place_.device_id : cuda::torch::kHost);
  }
  main_ = open(std::exchange(executable_.main.bytes, {}), settings_.session);
  for (const plan::Model& recipe : executable_.prologue) {
    for (const plan::Parameter& weight : recipe.parameters) weights_.push_back(weight.argument);
  }
  std::ranges::sort(weights_);
  weights_.erase(std::unique(weights_.begin(), weights_.end()), weights_.end());

  std::vector<bool> is_returned(executable_.argument_count);
  std::vector<int> views(base_results_.size());
  for (int i = 0; i < executable_.results.size(); ++i) {
    const Result& result = executable_.results[i];
    if (result.kind == Result::Kind::argument || result.kind == Result::Kind::view_of_argument) {
      is_returned[result.index] = true;
    }
    if (result.kind != Result::Kind::view_of_fetch) continue;
    const auto& [sizes, strides, offset] = result.layout;
    const bool covers =
        offset == 0 && dense_order(sizes, strides) &&
        product(sizes) == product(executable_.main.fetches[result.index].type.shape);
    int& base = base_results_[result.index];
    if (base >= 0 && executable_.results[base].is_base) continue;
    base = (++views[result.index] == 1 || result.is_base) && covers ? i : -1;
  }
  for (const Feed& feed : executable_.main.feeds) {
    if (feed.read_until == 0) continue;
    tells_progress_ = true;
    if (!is_returned[executable_.main.parameters[feed.index].argument]) {
      droppable_.push_back(&feed);
    }
  }
}

std::vector<Runner::Buffer> Runner::prepare(std::span<PyObject*> arguments) const {
  SessionSettings unprofiled = settings_.session;
  unprofiled.profile_prefix.clear();
  // Layers that are alike have the same recipe.
  std::map<std::string_view, std::unique_ptr<Session>> sessions;
  std::vector<Buffer> all;
  for (const plan::Model& recipe : executable_.prologue) {
    Call call(*this, arguments);
    OrtValues inputs(recipe.feeds.size());
    call.feed(recipe, inputs, nullptr);
    const auto run = [&] {
      std::unique_ptr<Session>& session = sessions[recipe.bytes];
      if (!session) session = open(recipe.bytes, unprofiled);
      return call.run(recipe, *session, inputs);
    };
    std::vector<Buffer> made;
    if (executable_.target.has_cpu_kernels()) {
      std::vector<std::string_view> sources;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const TensorView view = inputs.view(i);
        sources.emplace_back(static_cast<const char*>(view.data), view.bytes());
      }
      const auto shared = prepared_weights(recipe.bytes, sources, [&] {
        PreparedWeights weights;
        for (Buffer& buffer : run()) weights.push_back(std::move(buffer.owner));
        return weights;
      });
      for (const auto& weight : *shared) made.push_back({weight.get(), {shared, weight.get()}});
    } else {
      made = run();
    }
    for (size_t i = 0; i < made.size(); ++i) {
      const size_t place = recipe.fetches[i].place;
      all.resize(std::max(all.size(), place + 1));
      all[place] = std::move(made[i]);
    }
  }
  return all;
}

std::shared_ptr<const std::vector<Runner::Buffer>> Runner::prepared_for(
    std::span<PyObject*> arguments) {
  if (executable_.prologue.empty()) return nullptr;
  std::vector<Prepared::Weight> given;
  given.reserve(weights_.size());
  for (const int weight : weights_) {
    PyObject* tensor = arguments[weight];
    // Another graph of the same model may have written a buffer that this one only reads.
    given.push_back({tensor, view_tensor(tensor).data, version_of(tensor)});
  }
  for (const std::shared_ptr<Prepared>& known : prepared_) {
    if (known->buffers && known->weights == given) return known->buffers;
  }
  // Freeing a tensor may run Python code, and so let another thread change the list.
  for (const std::shared_ptr<Prepared>& known : std::vector(prepared_)) {
    const auto tensor = &Prepared::Weight::tensor;
    if (std::ranges::equal(known->weights, given, {}, tensor, tensor)) known->buffers.reset();
  }
  const auto prepared = std::make_shared<Prepared>();
  prepared->weights = std::move(given);
  prepared->buffers = std::make_shared<const std::vector<Buffer>>(prepare(arguments));
  // Later calls may come on any stream.
  if (settings_.session.cuda_operators) wait_for_gpu(settings_.device);
  const PyRef forget = callback([known = std::weak_ptr(prepared)] {
    if (const auto stale = known.lock()) stale->buffers.reset();
  });
  for (const int weight : weights_) {
    const PyRef storage = owned(PyObject_CallMethod(arguments[weight], "untyped_storage", nullptr));
    prepared->storages.push_back(owned(PyWeakref_NewRef(storage.get(), forget.get())));
  }
  std::erase_if(prepared_, [](const auto& other) { return !other->buffers; });
  return prepared_.emplace_back(prepared)->buffers;
}

PyRef Runner::call(std::span<PyObject*> arguments) {
  if (arguments.size() != executable_.argument_count) {
    throw std::invalid_argument("ortbridge: the graph takes " +
                                std::to_string(executable_.argument_count) + " arguments, not " +
                                std::to_string(arguments.size()));
  }
  const auto prepared = prepared_for(arguments);
  Call call(*this, arguments);
  if (!main_) return call.results({});
  auto inputs = std::move(last_inputs_);
  if (!inputs)
    inputs = std::make_unique<Inputs>(executable_.main, !executable_.target.has_cuda_kernels() &&
                                                            settings_.device.device_type == kDLCPU);
  call.feed(executable_.main, inputs->values, prepared.get(), &inputs->fixed);
  std::vector<Buffer> buffers = call.run(executable_.main, *main_, inputs->values);
  last_inputs_ = std::move(inputs);
  return call.results(std::move(buffers));
}

}  // namespace ortbridge::runtime
