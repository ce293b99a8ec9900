#pragma once

#include <compare>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shoal::layout {

using Sizes = std::vector<std::size_t>;

std::size_t volume_of(std::span<const std::size_t> extent);

// A range of indices along each axis of a tensor.
struct Box {
  Sizes offset;
  Sizes extent;

  [[nodiscard]] std::size_t volume() const { return volume_of(extent); }
  // "[0:4, 2:6]".
  [[nodiscard]] std::string text() const;
  auto operator<=>(const Box&) const = default;
};

// Nothing if they share no element.
std::optional<Box> intersection(const Box& left, const Box& right);

// Two of the boxes that share an element. None may be empty.
std::optional<std::pair<Box, Box>> find_overlap(std::span<const Box> boxes);

// A part of `whole` that lies in none of `parts`, if there is one.
std::optional<Box> find_gap(const Box& whole, std::span<const Box> parts);

}  // namespace shoal::layout
