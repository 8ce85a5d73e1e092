#pragma once

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// A text attribute as the enumerator that has its place in `names`.
template <class Enum>
Enum choice(const AttributeReader& attributes, TextName attribute,
            std::span<const std::string_view> names, const char* otherwise = "") {
  const std::string name = attributes.text(attribute).value_or(otherwise);
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    std::string known;
    for (std::string_view option : names) known.append(" ").append(option);
    fail("the attribute ", attribute.c_str(), " cannot be '", name, "'; it is one of", known);
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace ortbridge::kernels
