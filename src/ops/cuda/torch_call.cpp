#include "ops/cuda/torch_call.h"

#include <numeric>

#include "ir/window.h"

namespace ortbridge {
namespace {

Size code(Boxed kind) { return static_cast<int64_t>(kind); }

void append(Shape& numbers, const Integers& order, const Shape& extents) {
  numbers.emplace_back(std::ssize(order));
  numbers.insert(numbers.end(), order.begin(), order.end());
  for (const Size& extent : permuted(extents, order)) numbers.push_back(extent);
}

}  // namespace

TorchCall& TorchCall::prefix(Boxed kind) {
  arguments_.push_back(code(kind));
  return *this;
}

TorchCall& TorchCall::argument(Boxed kind) {
  ++argument_count_;
  return prefix(kind);
}

TorchCall& TorchCall::list(size_t count) {
  argument(Boxed::list).arguments_.emplace_back(count);
  argument_count_ -= static_cast<int64_t>(count);
  return *this;
}

TorchCall& TorchCall::number(const Size& value) {
  argument(Boxed::number).arguments_.push_back(value);
  return *this;
}

TorchCall& TorchCall::text(std::string_view value) {
  argument(Boxed::text).arguments_.emplace_back(std::ssize(value));
  arguments_.insert(arguments_.end(), value.begin(), value.end());
  return *this;
}

TorchCall& TorchCall::dtype(DType value) {
  argument(Boxed::dtype).arguments_.emplace_back(static_cast<int64_t>(value));
  return *this;
}

TorchCall& TorchCall::tensor(Value x) {
  inputs_.push_back(x);
  return argument(Boxed::strided);
}

// The node reads it in that order, so that the passes see a dense operand as the best.
TorchCall& TorchCall::tensor(Value x, const Shape& strides) {
  const Integers order = memory_order(x.shape(), strides);
  inputs_.push_back(b_.transpose(x, order));
  append(argument(Boxed::laid_out).arguments_, order, strides);
  needs_order_ = true;
  return *this;
}

TorchCall& TorchCall::handle(Value x) {
  inputs_.push_back(x);
  return argument(Boxed::handle);
}

TorchCall& TorchCall::result(const Type& type, const Integers& order) {
  results_.insert(results_.end(), {code(Boxed::laid_out), static_cast<int64_t>(type.dtype)});
  append(results_, order, type.shape);
  types_.push_back({type.dtype, permuted(type.shape, order)});
  orders_.emplace_back(order);
  return *this;
}

TorchCall& TorchCall::result(const Type& type) {
  Integers order(type.shape.size());
  std::iota(order.begin(), order.end(), 0);
  return result(type, order);
}

TorchCall& TorchCall::result(Boxed kind) {
  results_.push_back(code(kind));
  orders_.emplace_back();
  if (kind == Boxed::handle) {
    types_.push_back(aten::kHandleType);
    orders_.back().emplace();
  }
  return *this;
}

Values TorchCall::emit(bool draws_numbers) {
  unsupported_if(types_.empty(), "a call with no result");
  Shape numbers{argument_count_};
  numbers.insert(numbers.end(), arguments_.begin(), arguments_.end());
  numbers.emplace_back(std::ssize(orders_));
  numbers.insert(numbers.end(), results_.begin(), results_.end());
  const size_t first = op_.find('.'), last = op_.rfind('.');
  Attributes attributes{
      {"name", op_.substr(0, first) + "::" + op_.substr(first + 1, last - first - 1)},
      {"numbers", numbers},
      {"needs_order", int64_t{needs_order_}}};
  if (op_.substr(last + 1) != "default") attributes["overload"] = op_.substr(last + 1);
  Node& node = b_.graph().add(kTorchOp, inputs_, types_, attributes);
  if (draws_numbers) b_.graph().mark_effect(node);
  Values results;
  size_t next = 0;
  for (const std::optional<Integers>& order : orders_) {
    results.push_back(order ? b_.transpose(node.output(next++), inverse_permutation(*order))
                            : Value());
  }
  return results;
}

}  // namespace ortbridge
