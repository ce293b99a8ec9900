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

}  // namespace shoal
