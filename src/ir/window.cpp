#include "ir/window.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "ir/builder.h"

namespace ortbridge {
namespace {

Window whole(Value value) { return {value, 0, value.shape(), dense_strides(value.shape())}; }

// Each run of axes that steps evenly through memory may be split anew, but runs cannot be joined.
std::optional<Shape> reshaped_strides(const Window& from, const Shape& sizes) {
  if (is_dense(from.sizes, from.strides) || product(sizes) == 0) return dense_strides(sizes);
  Shape strides(sizes.size(), 1);
  int to = static_cast<int>(sizes.size()) - 1;
  for (int d = static_cast<int>(from.sizes.size()) - 1; d >= 0;) {
    if (from.sizes[d] == 1) {
      --d;
      continue;
    }
    const Size step = from.strides[d];
    Size run = 1;
    for (; d >= 0 && (from.sizes[d] == 1 || from.strides[d] == step * run); --d) {
      run = run * from.sizes[d];
    }
    for (Size covered = 1; covered != run; --to) {
      if (to < 0) return std::nullopt;
      strides[to] = step * covered;
      covered = covered * sizes[to];
    }
  }
  return strides;
}

Window apply(const Node& view, Window window) {
  const Shape& sizes = view.output().shape();
  if (view.is("view.transpose")) {
    window.strides = permuted(window.strides, view.integers("perm"));
  } else if (view.is("view.slice")) {
    Size& stride = window.strides[view.integer("axis")];
    window.offset = window.offset + view.sizes("start")[0] * stride;
    stride = stride * view.integer("step");
  } else if (view.is("view.expand")) {
    for (size_t d = 0; d < window.sizes.size(); ++d) {
      if (window.sizes[d] == 1) window.strides[d] = 0;
    }
    window.strides.insert(window.strides.begin(), sizes.size() - window.sizes.size(), 0);
  } else if (view.is("view.strided")) {
    if (!is_dense(window.sizes, window.strides)) window = whole(view.input(0));
    window.offset = window.offset + view.sizes("offset")[0];
    window.strides = view.sizes("strides");
  } else if (auto strides = reshaped_strides(window, sizes)) {
    window.strides = std::move(*strides);
  } else {
    window = {view.input(0), 0, {}, dense_strides(sizes)};
  }
  window.sizes = sizes;
  return window;
}

}  // namespace

bool Window::is_whole() const {
  return offset == 0 && is_dense(sizes, strides) && product(sizes) == buffer.numel();
}

Window window_of(Value value) {
  const Node* view = value.producer();
  if (view == nullptr || !view->is_view()) return whole(value);
  return apply(*view, window_of(view->input(0)));
}

bool is_dense(const Shape& sizes, const Shape& strides) {
  Size expected = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] != 1 && strides[d] != expected) return product(sizes) == 0;
    expected = expected * sizes[d];
  }
  return true;
}

std::optional<Integers> dense_order(const Shape& sizes, const Shape& strides) {
  Integers order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (is_dense(sizes, strides)) return order;
  Integers rest = order;
  std::erase_if(rest, [&](int64_t axis) { return sizes[axis] == 1; });
  Size expected = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] == 1) continue;
    const auto next =
        std::ranges::find(rest, expected, [&](int64_t axis) { return strides[axis]; });
    if (next == rest.end()) return std::nullopt;
    order[d] = *next;
    expected = expected * sizes[*next];
    rest.erase(next);
  }
  return order;
}

Integers memory_order(const Shape& sizes, const Shape& strides) {
  if (auto order = dense_order(sizes, strides)) return *order;
  // Any large number will do for a symbol, as the order of strides does not change with it.
  std::vector<std::string> symbols;
  for (const Size& stride : strides) stride.collect_symbols(symbols);
  Bindings typical;
  for (const std::string& symbol : symbols) typical.emplace_back(symbol, 1024);

  Integers order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  Integers places = order;
  std::erase_if(places, [&](int64_t axis) { return sizes[axis] == 1 || strides[axis] == 0; });
  Integers sorted = places;
  const auto typical_stride = [&](int64_t axis) {
    try {
      return strides[axis].evaluate(typical);
    } catch (const std::domain_error&) {
      // The symbols are not free of each other, and such values make a divisor 0.
      return std::numeric_limits<int64_t>::max();
    }
  };
  std::ranges::stable_sort(sorted, std::greater(), typical_stride);
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

}  // namespace ortbridge
