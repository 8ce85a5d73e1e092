#include "ort_ops/collectives/collective.h"

namespace ortbridge::collectives {
namespace {

using kernels::Dims;
using kernels::require;

int64_t product(const int64_t* begin, const int64_t* end) {
  return Dims(std::span(begin, end)).product();
}

Dims plan_scatter(Dims shape, int64_t ranks) {
  require(!shape.empty() && shape[0] % ranks == 0, "the first size of the shape ", shape,
          " must be divisible by the group's ", ranks, " ranks");
  shape[0] /= ranks;
  return shape;
}

Dims plan_even_exchange(const Dims& shape, int64_t ranks, Request& request) {
  require(shape.product() % ranks == 0, "the ", shape.product(), " elements of the shape ", shape,
          " must be divisible by the group's ", ranks, " ranks");
  request.sent = request.received = std::vector(ranks, shape.product() / ranks);
  return shape;
}

// Gives the sum of `rows`, and puts their sizes in elements into `counts`.
int64_t count_rows(std::span<const int64_t> rows, int64_t width, std::vector<int64_t>& counts) {
  int64_t total = 0;
  for (int64_t count : rows) {
    require(count >= 0 && !__builtin_add_overflow(total, count, &total), "the split size ", count,
            " is out of range");
    counts.push_back(Dims{count, width}.product());
  }
  return total;
}

Dims plan_exchange(Dims shape, int64_t ranks, std::span<const int64_t> splits, Request& request) {
  require(!shape.empty(), "a tensor with no dimensions cannot be split");
  require(splits.size() == 2 * ranks, "there must be two split sizes for each of the group's ",
          ranks, " ranks, but there are ", splits.size());
  const int64_t width = product(shape.begin() + 1, shape.end());
  const int64_t sent = count_rows(splits.first(ranks), width, request.sent);
  require(sent == shape[0], "the split sizes add up to ", sent, ", which does not divide up the ",
          shape[0], " rows of the shape ", shape);
  shape[0] = count_rows(splits.subspan(ranks), width, request.received);
  return shape;
}

}  // namespace

Collective::Collective(Kind kind, const kernels::AttributeReader& attributes)
    : settings_{kind, attributes.text("group").value_or(""),
                attributes.text("reduce_op").value_or("sum"),
                attributes.integer("root").value_or(0)},
      group_size_(attributes.integer("group_size")),
      axis_(attributes.integer("axis").value_or(0)) {}

Dims Collective::plan_gather(const Dims& shape, int64_t ranks, Request& request) const {
  Dims result = shape.empty() ? Dims{1} : shape;
  require(axis_ >= -result.size() && axis_ < result.size(), "axis ", axis_,
          " is out of range for the shape ", shape);
  const int axis = static_cast<int>(axis_ < 0 ? axis_ + result.size() : axis_);
  request.rows = product(result.begin(), result.begin() + axis);
  result[axis] = Dims{result[axis], ranks}.product();
  return result;
}

void Collective::run(const Operand& input, std::span<const int64_t> splits,
                     const Allocate& output) const {
  const int64_t ranks = transport().group_size(settings_.group);
  require(group_size_.value_or(ranks) == ranks, "group_size is ", group_size_.value_or(0),
          ", but the process group has ", ranks, " ranks");
  Request request{settings_, input.type, input.cuda_device,
                  Buffer{const_cast<void*>(input.data), input.shape.product()}};
  Dims shape = input.shape;
  switch (settings_.kind) {
    case Kind::all_reduce:
      break;
    case Kind::all_gather:
      shape = plan_gather(shape, ranks, request);
      break;
    case Kind::reduce_scatter:
      shape = plan_scatter(shape, ranks);
      break;
    case Kind::all_to_all:
      shape = splits.empty() ? plan_even_exchange(shape, ranks, request)
                             : plan_exchange(shape, ranks, splits, request);
      break;
    case Kind::broadcast:
      require(settings_.root >= 0 && settings_.root < ranks, "the root must be one of the group's ",
              ranks, " ranks, not ", settings_.root);
      break;
  }
  request.output = {output(shape), shape.product()};
  transport().exchange(request);
}

}  // namespace ortbridge::collectives
