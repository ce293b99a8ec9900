// Row plans: which rows go to which group, and how results go back into the rows' first order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace shoal::layout {

// Consecutive rows of one piece of a column.
struct Run {
  std::size_t piece = 0;
  std::size_t start = 0;
  std::size_t count = 0;
  bool operator==(const Run&) const = default;
};

// A column told as runs, one after the other.
using Runs = std::vector<Run>;

std::size_t total_rows(const Runs& runs);

// One group's rows of the input, which is piece 0. The last `padding` of them repeat real rows.
struct Share {
  Runs runs;
  std::size_t padding = 0;
};

enum class Uneven : std::uint8_t { kAllow, kPad, kError };

struct CutOptions {
  Uneven uneven = Uneven::kAllow;
  std::size_t together = 1;
  std::optional<std::vector<double>> cost;
};

// Every row lands in exactly one share, in ascending order there. The result depends on the arguments
// alone, so each rank can work it out for itself. Throws BadInput.
std::vector<Share> cut(std::size_t rows, std::size_t groups, const CutOptions& options);

// Given how many rows each share yielded, lists the results in the input's order, without those made from
// padding. Piece i is share i's result. Throws BadInput unless all rows yielded the same whole number.
Runs join(std::span<const Share> shares, std::span<const std::size_t> yielded);

// The rows of `column` at the positions in `wanted`.
Runs select(const Runs& column, const Runs& wanted);

}  // namespace shoal::layout
