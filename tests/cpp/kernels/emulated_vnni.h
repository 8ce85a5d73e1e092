// Lets the AVX-VNNI kernel run on a processor that has only AVX2: no emulator at hand has it.
#pragma once

#include <cstdint>

namespace ortbridge::testing {

// While one lives, a handler of SIGILL carries out that kernel's one new instruction.
class EmulatedVnni {
 public:
  EmulatedVnni();
  EmulatedVnni(const EmulatedVnni&) = delete;
  EmulatedVnni& operator=(const EmulatedVnni&) = delete;
  ~EmulatedVnni();

  bool is_on() const { return is_on_; }
  // How many instructions it has carried out.
  static int64_t count();

 private:
  bool is_on_ = false;
};

}  // namespace ortbridge::testing
