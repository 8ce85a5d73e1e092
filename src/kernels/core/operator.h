// What a custom operator is. Nothing here knows ONNX Runtime: src/ort_ops adapts it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/core/tensor.h"
#include "schema/names.h"

namespace ortbridge::kernels {

namespace detail {
template <class T>
std::string text(const T& part) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::to_string(part);
  } else if constexpr (std::is_same_v<T, Dims>) {
    return to_string(part);
  } else if constexpr (std::is_same_v<T, DType>) {
    return std::string(name_of(part));
  } else {
    return std::string(part);
  }
}
}  // namespace detail

// A model file may come from anywhere, so a kernel checks all that it relies on. The message gives
// the requirement and the value that came; the operator's name is put before it.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw std::invalid_argument((detail::text(parts) + ...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]]
    fail(parts...);
}

// What eager raises as torch.linalg.LinAlgError, which programs catch to try again with a better
// conditioned matrix.
struct BadMatrix : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// A node's attributes. Each lookup gives nothing if the attribute is absent.
class AttributeReader {
 public:
  virtual ~AttributeReader() = default;
  virtual std::optional<int64_t> integer(IntegerName name) const = 0;
  virtual std::optional<float> real(RealName name) const = 0;
  virtual std::optional<std::string> text(TextName name) const = 0;
  virtual std::optional<std::vector<int64_t>> integers(IntegersName name) const = 0;
};

// One call of one kernel.
class Context {
 public:
  virtual ~Context() = default;

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has_input(int i) const { return i < input_count() && inputs_[i].has_value(); }
  // An input may have any strides. It is known to lie inside its buffer.
  const Tensor& input(int i) const;
  // The same, after checking its dtype and, unless `rank` is negative, its rank.
  const Tensor& input(int i, DType dtype, int rank = -1) const;
  // `tensor` itself if it is dense, or else a dense copy that lasts until the kernel returns.
  Tensor dense(const Tensor& tensor);

  virtual int output_count() const = 0;
  // Allocates an output: dense and not initialized. A kernel must ask for each of its outputs.
  virtual Tensor output(int i, DType dtype, const Dims& shape) = 0;

  // Uninitialized memory, aligned to 64 bytes, that lasts until the kernel returns.
  // Not for use inside parallel_for.
  virtual void* scratch_bytes(size_t bytes) = 0;
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(Dims{count, sizeof(T)}.product()));
  }

  // Runs body(task, worker) for each task in [0, tasks), in parallel. A thread mostly gets
  // neighbouring tasks, in order. `worker` is below workers() and is never shared by two running
  // tasks. A single task runs on the caller's thread. The first exception is thrown again here.
  // Does not nest.
  virtual void parallel_for(int64_t tasks, const std::function<void(int64_t, int)>& body) = 0;
  virtual int workers() const = 0;
  // A hint: the next parallel_for reads this weight once, in the order of its tasks, and waits for
  // memory all the while.
  virtual void will_stream(const void* /*weight*/, int64_t /*bytes*/) {}
  // Splits [0, count) into ranges and runs body(begin, end, worker) on each. `cost` is roughly the
  // number of elements that one item touches: small jobs stay on the caller's thread.
  void parallel_ranges(int64_t count, int64_t cost,
                       const std::function<void(int64_t, int64_t, int)>& body);

 protected:
  std::vector<std::optional<Tensor>> inputs_;
};

// Built from a node's attributes, once. Several threads may be inside run() at a time.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Context& context) const = 0;
};

struct Operator {
  const char* name;
  std::unique_ptr<Kernel> (*create)(const AttributeReader&);
  // Output 0 is the buffer of input 0, which the kernel writes.
  bool in_place = false;
};

// All operators of the `ortbridge` domain.
std::vector<Operator>& operators();

// `const Register<Softmax> kSoftmax("Softmax");` adds an operator.
template <class K>
struct Register {
  explicit Register(FusedName name) {
    auto create = [](const AttributeReader& attributes) -> std::unique_ptr<Kernel> {
      return std::make_unique<K>(attributes);
    };
    operators().push_back({name.c_str(), create, name->home == schema::cpu_in_place});
  }
};

}  // namespace ortbridge::kernels
