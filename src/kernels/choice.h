#pragma once

#include "kernels/operator.h"

namespace ortbridge::kernels {

// A text attribute as the enumerator that has its place in `names`.
template <class Enum>
Enum choice(const Attributes& attributes, const char* attribute,
            std::span<const std::string_view> names, const char* otherwise = "") {
  const std::string name = attributes.text(attribute).value_or(otherwise);
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "the attribute ", attribute, " cannot be '", name, "'");
  return static_cast<Enum>(found - names.begin());
}

}  // namespace ortbridge::kernels
