#pragma once

#include <functional>
#include <type_traits>
#include <vector>

namespace shoal {

// What `convert` makes of each item. C++20 has no std::ranges::to.
template <class Items, class Convert>
auto transformed(Items&& items, const Convert& convert) {
  std::vector<std::decay_t<decltype(std::invoke(convert, *items.begin()))>> converted;
  converted.reserve(items.size());
  for (auto&& item : items) converted.push_back(std::invoke(convert, item));
  return converted;
}

// Null if the map lacks that key.
auto* find_in(auto& map, const auto& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace shoal
