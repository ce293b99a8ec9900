// Pack plans: which completions share a forward pass, when each group's prompt is computed once in it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace shoal::layout {

struct Completion {
  std::size_t group = 0;
  std::size_t member = 0;
  auto operator<=>(const Completion&) const = default;
};

// In ascending order, so a group's completions are neighbours.
using Pack = std::vector<Completion>;

// Takes lengths in tokens. A pack costs its completions, and the prompt of each group in it once; only a pack
// of one completion may cost more than `budget`. Every completion lands in one pack, but for those of length
// 0, and a group that fits the budget is not split. Throws BadInput.
std::vector<Pack> pack(std::span<const std::size_t> prompts,
                       std::span<const std::vector<std::size_t>> completions, std::size_t budget);

}  // namespace shoal::layout
