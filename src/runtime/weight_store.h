// The process's prepared weights. Graphs for other shapes of a model get the same memory.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ortbridge::runtime {

// The memory of each result of a recipe.
using PreparedWeights = std::vector<std::shared_ptr<void>>;

// What the model `recipe` makes of `sources`, which lie on the host. `prepare` runs it, unless
// someone still holds its results for these very bytes. Their contents are compared, by a hash,
// since a write through `.data` or by a fused optimizer leaves no other trace.
std::shared_ptr<const PreparedWeights> prepared_weights(
    const std::string& recipe, std::span<const std::string_view> sources,
    const std::function<PreparedWeights()>& prepare);

}  // namespace ortbridge::runtime
