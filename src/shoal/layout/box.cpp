#include "shoal/layout/box.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

std::size_t end_of(const Box& box, std::size_t axis) { return box.offset[axis] + box.extent[axis]; }

bool meet(const Box& left, const Box& right) {
  for (std::size_t axis = 0; axis < left.offset.size(); ++axis) {
    if (std::max(left.offset[axis], right.offset[axis]) >= std::min(end_of(left, axis), end_of(right, axis)))
      return false;
  }
  return true;
}

// Appends the slabs of `box` on each side of `hole`, which is inside it.
void cut_out(Box box, const Box& hole, std::vector<Box>& rest) {
  for (std::size_t axis = 0; axis < box.offset.size(); ++axis) {
    for (const auto& [start, end] :
         {std::pair(box.offset[axis], hole.offset[axis]), std::pair(end_of(hole, axis), end_of(box, axis))}) {
      if (start == end) continue;
      rest.push_back(box);
      rest.back().offset[axis] = start;
      rest.back().extent[axis] = end - start;
    }
    box.offset[axis] = hole.offset[axis];
    box.extent[axis] = hole.extent[axis];
  }
}

// The axis along which the boxes start in the most places.
std::size_t most_cut_axis(std::span<const Box> boxes) {
  std::vector<std::set<std::size_t>> starts(boxes.front().offset.size());
  for (const Box& box : boxes) {
    for (std::size_t axis = 0; axis < starts.size(); ++axis) starts[axis].insert(box.offset[axis]);
  }
  const auto most = std::ranges::max_element(starts, {}, [](const auto& places) { return places.size(); });
  return static_cast<std::size_t>(most - starts.begin());
}

}  // namespace

std::size_t volume_of(std::span<const std::size_t> extent) {
  return std::accumulate(extent.begin(), extent.end(), std::size_t{1}, std::multiplies());
}

std::string Box::text() const {
  std::string ranges;
  for (std::size_t axis = 0; axis < offset.size(); ++axis)
    ranges += concat(axis == 0 ? "" : ", ", offset[axis], ":", end_of(*this, axis));
  return concat("[", ranges, "]");
}

std::optional<Box> intersection(const Box& left, const Box& right) {
  if (!meet(left, right)) return std::nullopt;
  Box shared = left;
  for (std::size_t axis = 0; axis < shared.offset.size(); ++axis) {
    shared.offset[axis] = std::max(left.offset[axis], right.offset[axis]);
    shared.extent[axis] = std::min(end_of(left, axis), end_of(right, axis)) - shared.offset[axis];
  }
  return shared;
}

std::optional<std::pair<Box, Box>> find_overlap(std::span<const Box> boxes) {
  if (boxes.size() < 2) return std::nullopt;
  if (boxes.front().offset.empty()) return std::pair(boxes[0], boxes[1]);
  const std::size_t axis = most_cut_axis(boxes);
  std::vector<const Box*> sorted;
  for (const Box& box : boxes) sorted.push_back(&box);
  std::ranges::sort(sorted, {}, [axis](const Box* box) { return std::pair(box->offset[axis], box); });
  for (auto first = sorted.begin(); first != sorted.end(); ++first) {
    for (auto second = std::next(first); second != sorted.end(); ++second) {
      if ((*second)->offset[axis] >= end_of(**first, axis)) break;
      if (meet(**first, **second)) return std::pair(**first, **second);
    }
  }
  return std::nullopt;
}

std::optional<Box> find_gap(const Box& whole, std::span<const Box> parts) {
  std::vector<Box> left{whole};
  for (const Box& part : parts) {
    for (Box& box : std::exchange(left, {})) {
      if (const auto hole = intersection(box, part)) {
        cut_out(std::move(box), *hole, left);
      } else {
        left.push_back(std::move(box));
      }
    }
  }
  return left.empty() ? std::nullopt : std::optional(std::ranges::min(left));
}

}  // namespace shoal::layout
