// Torch(tensors...) {name, overload}: calls one of PyTorch's operators through its dispatcher.
// schema/cuda_nodes.h says how the node's numbers describe the call.
#include <utility>

#include "ort_ops/cuda/launcher.h"
#include "ort_ops/cuda/memory.h"
#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {
namespace {

// The tensor whose axes, taken in `order`, are those of `seen`.
Tensor before_permuting(const Tensor& seen, const Dims& order) {
  Tensor tensor = seen;
  for (int d = 0; d < order.size(); ++d) {
    tensor.shape[static_cast<int>(order[d])] = seen.shape[d];
    tensor.strides[static_cast<int>(order[d])] = seen.strides[d];
  }
  return tensor;
}

bool has_strides(const Tensor& tensor, const Dims& strides) {
  for (int d = 0; d < tensor.rank(); ++d) {
    if (tensor.shape[d] > 1 && tensor.strides[d] != strides[d]) return tensor.numel() == 0;
  }
  return true;
}

class Call {
 public:
  Call(Context& context, bool sizes_vary)
      : context_(context), numbers_(context.numbers()), sizes_vary_(sizes_vary) {}

  void run(const std::string& name, const std::string& overload) {
    std::vector<torch::Boxed> stack(next());
    for (torch::Boxed& place : stack) place = argument();
    const int64_t count = next();
    stack.resize(std::max<size_t>(stack.size(), count));
    torch::call(name, overload, stack.data());

    // All results get an owner before any can fail.
    std::vector<Result> results;
    for (int64_t i = 0; i < count; ++i) {
      const auto kind = static_cast<Boxed>(next());
      if (kind == Boxed::unused_number) continue;
      Result result{torch::unbox(stack[i]), kind};
      if (kind == Boxed::laid_out) {
        result.dtype = static_cast<DType>(next());
        result.order = dims(next());
        result.sizes = dims(result.order.size());
      }
      if (kind != Boxed::unused_tensor) results.push_back(std::move(result));
    }
    for (int i = 0; i < results.size(); ++i) give(i, results[i], name);
  }

 private:
  struct Result {
    torch::Handle tensor;
    Boxed kind;
    DType dtype;
    Dims order, sizes;
  };

  int device() const { return context_.run().device; }
  int64_t next() { return take(1)[0]; }
  Dims dims(size_t count) { return Dims(take(count)); }
  std::span<const int64_t> take(size_t count) {
    return std::exchange(numbers_, numbers_.subspan(count)).first(count);
  }
  const Operand& operand() { return context_.inputs().at(next_operand_++); }

  torch::Boxed argument() {
    switch (static_cast<Boxed>(next())) {
      case Boxed::some:
        return torch::some(argument());
      case Boxed::list: {
        std::vector<torch::Boxed> items(next());
        for (torch::Boxed& item : items) item = argument();
        return torch::box(items);
      }
      case Boxed::number:
        return next();
      case Boxed::text: {
        const std::span<const int64_t> characters = take(next());
        return torch::box(std::string(characters.begin(), characters.end()));
      }
      case Boxed::dtype:
        return torch::box(static_cast<DType>(next()));
      case Boxed::undefined:
        return torch::box(torch::undefined());
      case Boxed::handle:
        return torch::box(torch::share(operand().data));
      case Boxed::strided: {
        const Operand& given = operand();
        return lend(given.first_position ? copied(given, dense_strides(given.shape))
                                         : Tensor(given));
      }
      case Boxed::laid_out: {
        const Dims order = dims(next()), strides = dims(order.size());
        return lend(before_permuting(with_strides(operand(), strides), order));
      }
      default:
        return 0;
    }
  }

  torch::Boxed lend(const Tensor& tensor) {
    lent_.push_back(tensor);
    return torch::box(torch::borrow(tensor, device()));
  }

  // PyTorch chose its kernel, and foresaw the strides of the results, for an operand like this.
  Tensor with_strides(const Operand& given, const Dims& strides) {
    const bool fits = !given.first_position && has_strides(given, strides) && given.is_aligned();
    return fits ? Tensor{given.data, given.dtype, given.shape, strides} : copied(given, strides);
  }

  Tensor copied(Operand from, const Dims& strides) {
    Tensor whole{nullptr, from.dtype, from.shape, strides};
    if (whole.numel() == 0) return whole;
    // Kernels may read the padding of the last row, so there is room for it.
    int64_t span = 1, padded = 1;
    for (int d = 0; d < from.rank(); ++d) {
      if (strides[d] == 0) from.shape[d] = 1;
      span += (from.shape[d] - 1) * strides[d];
      if (from.shape[d] > 1) padded = std::max(padded, from.shape[d] * strides[d]);
    }
    whole.data = context_.scratch(from.dtype, {std::max(span, padded)}).data;
    copy(context_, from, {whole.data, from.dtype, from.shape, strides}, sizes_vary_);
    return whole;
  }

  void give(int index, Result& result, const std::string& name) {
    if (result.kind == Boxed::handle) {
      void* address = result.tensor.get();
      return context_.give_output(index, std::move(result.tensor), address, {});
    }
    const Tensor made = torch::describe(result.tensor.get());
    const Tensor seen{made.data, result.dtype, result.sizes, dense_strides(result.sizes)};
    Tensor wanted = before_permuting(seen, result.order);
    require(made.shape == wanted.shape && made.dtype == wanted.dtype, name, " gave ", made.dtype,
            made.shape, ", but PyTorch's tracing foresaw ", wanted.dtype, wanted.shape);
    const auto is_shared = [&](const Tensor& other) { return made.may_overlap(other); };
    if (has_strides(made, wanted.strides) && torch::starts_storage(result.tensor.get(), device()) &&
        std::ranges::none_of(lent_, is_shared)) {
      lent_.push_back(made);
      return context_.give_output(index, std::move(result.tensor), made.data, result.sizes);
    }
    wanted.data = context_.output(index, result.dtype, result.sizes).data;
    torch::copy(torch::borrow(wanted, device()).get(), result.tensor.get());
  }

  Context& context_;
  std::span<const int64_t> numbers_;
  bool sizes_vary_;
  size_t next_operand_ = 0;
  // The memory that a result must not share if it is to be an output as it is.
  std::vector<Tensor> lent_;
};

class Torch : public Kernel {
 public:
  explicit Torch(const AttributeReader& attributes)
      : name_(attributes.text("name").value()),
        overload_(attributes.text("overload").value_or("")),
        sizes_vary_(Launcher::sizes_vary(attributes)) {}

  void run(Context& context) const override { Call(context, sizes_vary_).run(name_, overload_); }

 private:
  std::string name_, overload_;
  bool sizes_vary_;
};

const Register<Torch> kTorch("Torch");

}  // namespace
}  // namespace ortbridge::cuda
