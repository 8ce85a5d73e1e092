#include "plan/archive.h"

#include <cstring>

#include "ir/text.h"

namespace ortbridge::plan {
namespace {

template <class T, class... Options>
concept OneOf = (std::same_as<T, Options> || ...);

// Gives `visit` each field of a struct. One that gains a field no longer compiles here.
template <class T, class Visit>
void each_field(T& whole, Visit& visit) {
  using Plain = std::remove_const_t<T>;
  const auto all = [&](auto&... fields) { (visit(fields), ...); };
  if constexpr (OneOf<Plain, Features>) {
    auto& [a] = whole;
    all(a);
  } else if constexpr (OneOf<Plain, Layout, Target>) {
    auto& [a, b, c] = whole;
    all(a, b, c);
  } else if constexpr (OneOf<Plain, Feed, LayerOutcome>) {
    auto& [a, b, c, d] = whole;
    all(a, b, c, d);
  } else if constexpr (OneOf<Plain, Fetch>) {
    auto& [a, b, c, d, e] = whole;
    all(a, b, c, d, e);
  } else if constexpr (OneOf<Plain, Parameter, Result, SymbolSource>) {
    auto& [a, b, c, d, e, f] = whole;
    all(a, b, c, d, e, f);
  } else if constexpr (OneOf<Plain, Model>) {
    auto& [a, b, c, d, e, f, g] = whole;
    all(a, b, c, d, e, f, g);
  } else if constexpr (OneOf<Plain, Executable>) {
    auto& [a, b, c, d, e, f, g, h] = whole;
    all(a, b, c, d, e, f, g, h);
  } else {
    auto& [a, b] = whole;
    all(a, b);
  }
}

struct Writer {
  std::string bytes;

  template <class T>
  void operator()(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    } else if constexpr (OneOf<T, Size>) {
      (*this)(to_text(value));
    } else if constexpr (OneOf<T, std::string>) {
      (*this)(value.size());
      bytes += value;
    } else if constexpr (std::ranges::range<T>) {
      (*this)(value.size());
      for (const auto& item : value) (*this)(item);
    } else {
      each_field(value, *this);
    }
  }
};

struct Reader {
  std::string_view rest;

  std::string_view take(size_t count) {
    if (count > rest.size()) throw std::invalid_argument("ortbridge: a compiled graph is cut off");
    return std::exchange(rest, rest.substr(count)).substr(0, count);
  }

  template <class T>
  T read() {
    T value{};
    (*this)(value);
    return value;
  }

  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    } else if constexpr (OneOf<T, Size>) {
      value = parse_size(read<std::string>());
    } else if constexpr (OneOf<T, std::string>) {
      value = take(read<size_t>());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto& entry : read<std::vector<std::pair<std::string, int>>>()) value.insert(entry);
    } else if constexpr (std::ranges::range<T>) {
      for (auto left = read<size_t>(); left > 0; --left) (*this)(value.emplace_back());
    } else {
      each_field(value, *this);
    }
  }
};

size_t checksum(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

}  // namespace

std::string to_bytes(const Executable& executable) {
  Writer body, heading;
  body(executable);
  heading(checksum(body.bytes));
  return heading.bytes + body.bytes;
}

Executable from_bytes(std::string_view bytes) {
  Reader reader{bytes};
  const auto expected = reader.read<size_t>();
  if (expected != checksum(reader.rest)) {
    throw std::invalid_argument("ortbridge: a compiled graph is damaged");
  }
  return reader.read<Executable>();
}

}  // namespace ortbridge::plan
