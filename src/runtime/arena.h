// The process's memory for tensors on the CPU: ONNX Runtime's intermediate values and our outputs.
#pragma once

#include <cstddef>
#include <memory>

namespace ortbridge::runtime::arena {

// Aligned to 64 bytes and never null. Throws if the system refuses. Any thread may call these.
void* allocate(size_t bytes);
void release(void* block) noexcept;
// A block that is released with its last owner.
std::shared_ptr<void> allocate_shared(size_t bytes);

// Gives all free pages back to the system now. Otherwise they go back after ten idle seconds.
void trim() noexcept;
size_t bytes_in_use();

}  // namespace ortbridge::runtime::arena
