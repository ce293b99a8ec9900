#include "shoal/layout/packs.h"

#include <algorithm>
#include <functional>
#include <map>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

struct Load {
  std::size_t tokens = 0;
  Pack completions;
};

// Best fit, largest first. A load beyond the capacity gets a bin of its own.
std::vector<Load> fill_bins(std::vector<Load> loads, std::size_t capacity) {
  std::ranges::sort(loads, [](const Load& left, const Load& right) {
    return left.tokens != right.tokens ? left.tokens > right.tokens : left.completions < right.completions;
  });
  std::vector<Load> bins;
  std::multimap<std::size_t, std::size_t> by_room;
  for (const Load& load : loads) {
    std::size_t index = bins.size();
    if (const auto tightest = by_room.lower_bound(load.tokens); tightest != by_room.end()) {
      index = tightest->second;
      by_room.erase(tightest);
    } else {
      bins.emplace_back();
    }
    Load& bin = bins[index];
    bin.tokens += load.tokens;
    bin.completions.insert(bin.completions.end(), load.completions.begin(), load.completions.end());
    if (bin.tokens < capacity) by_room.emplace(capacity - bin.tokens, index);
  }
  return bins;
}

}  // namespace

std::vector<Pack> pack(std::span<const std::size_t> prompts,
                       std::span<const std::vector<std::size_t>> completions, std::size_t budget) {
  if (prompts.size() != completions.size()) {
    throw BadInput(
        concat("there are ", prompts.size(), " prompts, but ", completions.size(), " groups of completions"));
  }
  std::vector<Load> pieces;  // of groups, each with its prompt
  for (std::size_t group = 0; group < prompts.size(); ++group) {
    std::vector<Load> members;
    for (std::size_t member = 0; member < completions[group].size(); ++member) {
      if (const std::size_t tokens = completions[group][member]) {
        members.push_back({.tokens = tokens, .completions = {{.group = group, .member = member}}});
      }
    }
    for (Load& piece : fill_bins(std::move(members), budget - std::min(budget, prompts[group]))) {
      piece.tokens += prompts[group];
      pieces.push_back(std::move(piece));
    }
  }
  std::vector<Pack> packs;
  for (Load& bin : fill_bins(std::move(pieces), budget)) {
    std::ranges::sort(bin.completions);
    packs.push_back(std::move(bin.completions));
  }
  return packs;
}

}  // namespace shoal::layout
