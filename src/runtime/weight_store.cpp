#include "runtime/weight_store.h"

#include <map>
#include <mutex>

namespace ortbridge::runtime {
namespace {

// For each source, its address and the hash of its contents. Then the recipe.
using Key = std::pair<std::vector<std::pair<uintptr_t, size_t>>, std::string>;

class Store {
 public:
  std::shared_ptr<const PreparedWeights> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second.lock();
  }

  void add(const Key& key, const std::shared_ptr<const PreparedWeights>& weights) {
    const std::scoped_lock lock(mutex_);
    entries_[key] = weights;
    if (entries_.size() <= 2 * live_) return;
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    live_ = entries_.size();
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const PreparedWeights>> entries_;
  size_t live_ = 0;  // At the last sweep.
};

}  // namespace

std::shared_ptr<const PreparedWeights> prepared_weights(
    const std::string& recipe, std::span<const std::string_view> sources,
    const std::function<PreparedWeights()>& prepare) {
  static auto& store = *new Store;
  Key key{{}, recipe};
  for (const std::string_view& source : sources) {
    key.first.emplace_back(reinterpret_cast<uintptr_t>(std::to_address(source.begin())),
                           std::hash<std::string_view>()(source));
  }
  if (auto known = store.find(key)) return known;
  auto made = std::make_shared<const PreparedWeights>(prepare());
  store.add(key, made);
  return made;
}

}  // namespace ortbridge::runtime
