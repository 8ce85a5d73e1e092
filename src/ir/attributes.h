// A node's attributes, which only a declared name can set.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "ir/size.h"
#include "schema/names.h"

namespace ortbridge {

using Integers = std::vector<int64_t>;

// In the order of schema::Kind. A double is written to ONNX as a float.
using Attribute = std::variant<int64_t, double, std::string, Integers, Shape>;

class Attributes {
 public:
  struct Entry {
    AttributeName name;
    Attribute value;
  };

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) {
    for (const Entry& entry : entries) values_.emplace(entry.name.c_str(), entry.value);
  }

  Attribute& operator[](AttributeName name) { return values_[name.c_str()]; }
  // Null if it is not set.
  const Attribute* find(AttributeName name) const {
    const auto found = values_.find(name.c_str());
    return found == values_.end() ? nullptr : &found->second;
  }
  // Adds those that are not set yet.
  void insert(const Attributes& more) { values_.insert(more.begin(), more.end()); }
  void erase(AttributeName name) { values_.erase(name.c_str()); }

  using Map = std::map<std::string_view, Attribute>;
  Map::const_iterator begin() const { return values_.begin(); }
  Map::const_iterator end() const { return values_.end(); }
  bool empty() const { return values_.empty(); }
  bool operator==(const Attributes&) const = default;

 private:
  Map values_;
};

}  // namespace ortbridge
