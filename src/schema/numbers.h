// Reads a number, whatever the locale.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

#ifndef __cpp_lib_to_chars
#include <locale.h>  // NOLINT(modernize-deprecated-headers)
#include <stdlib.h>  // NOLINT(modernize-deprecated-headers)
#ifdef __APPLE__
#include <xlocale.h>
#endif
#endif

namespace ortbridge {

// Gives how many characters at the start of `text` it took, or 0 if they are no such number.
template <class T>
size_t read_number(std::string_view text, T& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() ? end - text.data() : 0;
}

#ifndef __cpp_lib_to_chars  // Apple's library has from_chars for integers alone.
inline size_t read_number(std::string_view text, double& number) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string start(text.substr(0, 64));
  char* end = nullptr;
  number = strtod_l(start.c_str(), &end, plain);
  return end - start.c_str();
}
#endif

}  // namespace ortbridge
