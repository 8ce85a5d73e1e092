#include "ort_ops/collectives/transport.h"

#include <atomic>
#include <stdexcept>

namespace ortbridge::collectives {
namespace {

// Never freed, since it may hold Python objects past the interpreter's end.
std::atomic<const Transport*> installed = nullptr;

}  // namespace

void set_transport(std::unique_ptr<Transport> transport) {
  if (installed == nullptr) installed = transport.release();
}

const Transport& transport() {
  if (installed == nullptr) {
    throw std::runtime_error(
        "collectives run on torch.distributed, so they need a Python process that got this "
        "library from ortbridge.ops_library_path()");
  }
  return *installed;
}

}  // namespace ortbridge::collectives
