#include "ort_ops/cuda/memory.h"

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace ortbridge::cuda {
namespace {

thread_local Offer* current_offer = nullptr;

// Never destroyed, as a session may outlive static destructors.
struct Allocations {
  std::mutex mutex;
  std::unordered_map<void*, torch::Handle> tensors;
};
Allocations& allocations = *new Allocations;
// Spares a process that uses no GPU the lock.
std::atomic<bool> in_use = false;

void* keep(torch::Handle tensor, void* address) {
  in_use = true;
  const std::scoped_lock lock(allocations.mutex);
  allocations.tensors.emplace(address, std::move(tensor));
  return address;
}

}  // namespace

Offer::Offer(torch::Handle tensor, void* address) : tensor_(std::move(tensor)), address_(address) {
  current_offer = this;
}

Offer::~Offer() { current_offer = nullptr; }

void* take_offer() {
  Offer* offer = std::exchange(current_offer, nullptr);
  return offer != nullptr ? keep(std::move(offer->tensor_), offer->address_) : nullptr;
}

void* allocate(size_t bytes, int device) {
  if (void* offered = take_offer()) return offered;
  const int64_t sizes[] = {std::max<int64_t>(bytes, 1)}, strides[] = {1};
  torch::Handle tensor = torch::empty(sizes, strides, DType::uint8, device);
  void* address = torch::describe(tensor.get()).data;
  return keep(std::move(tensor), address);
}

bool release(void* address) noexcept {
  if (!in_use) return false;
  std::unique_lock lock(allocations.mutex);
  const auto entry = allocations.tensors.extract(address);
  lock.unlock();  // Dropping a tensor may take the GIL.
  return !entry.empty();
}

void* tensor_at(void* address) {
  const std::scoped_lock lock(allocations.mutex);
  const auto found = allocations.tensors.find(address);
  return found != allocations.tensors.end() ? found->second.get() : nullptr;
}

}  // namespace ortbridge::cuda
