#include "shoal/layout/rows.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <tuple>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

void append(Runs& runs, const Run& run) {
  if (run.count == 0) return;
  if (!runs.empty() && runs.back().piece == run.piece && runs.back().start + runs.back().count == run.start) {
    runs.back().count += run.count;
  } else {
    runs.push_back(run);
  }
}

void validate(std::size_t rows, std::size_t groups, const CutOptions& options) {
  if (groups == 0) throw BadInput("rows cannot be cut over no groups");
  if (options.together == 0) throw BadInput("together must be at least 1");
  if (rows % options.together != 0) {
    throw BadInput(concat(rows, " rows do not form whole blocks of together=", options.together));
  }
  if (options.uneven == Uneven::kError && rows / options.together % groups != 0) {
    const std::string blocks = options.together == 1 ? "" : concat(" in blocks of ", options.together);
    throw BadInput(concat(rows, " rows", blocks, " do not divide evenly over ", groups,
                          R"( groups. Pass uneven="allow" or uneven="pad".)"));
  }
  if (!options.cost) return;
  const std::vector<double>& cost = *options.cost;
  if (cost.size() != rows) throw BadInput(concat("cost has ", cost.size(), " values for ", rows, " rows"));
  const auto bad =
      std::ranges::find_if(cost, [](double value) { return !std::isfinite(value) || value < 0; });
  if (bad != cost.end()) {
    throw BadInput(concat("the cost of row ", bad - cost.begin(), " is ", *bad,
                          "; costs must be finite and not negative"));
  }
}

// A block is `together` consecutive rows.
void deal_in_order(std::vector<Share>& shares, std::size_t blocks, std::size_t together) {
  std::size_t start = 0;
  for (std::size_t group = 0; group < shares.size(); ++group) {
    const std::size_t count =
        ((blocks / shares.size()) + (group < blocks % shares.size() ? 1 : 0)) * together;
    append(shares[group].runs, {.start = start, .count = count});
    start += count;
  }
}

// The dearest block goes to the lightest group that has fewer than `most` blocks.
void deal_by_cost(std::vector<Share>& shares, const std::vector<double>& cost, std::size_t together,
                  std::size_t most) {
  std::vector<double> block_cost(cost.size() / together);
  for (std::size_t row = 0; row < cost.size(); ++row) block_cost[row / together] += cost[row];
  std::vector<std::size_t> dearest_first(block_cost.size());
  std::iota(dearest_first.begin(), dearest_first.end(), 0);
  std::ranges::sort(dearest_first, {},
                    [&](std::size_t block) { return std::pair(-block_cost[block], block); });

  using GroupLoad = std::tuple<double, std::size_t, std::size_t>;  // cost, blocks, group
  std::priority_queue<GroupLoad, std::vector<GroupLoad>, std::greater<>> lightest;
  for (std::size_t group = 0; group < shares.size(); ++group) lightest.emplace(0.0, 0, group);
  std::vector<std::size_t> owner(block_cost.size());
  for (const std::size_t block : dearest_first) {
    const auto [load, held, group] = lightest.top();
    lightest.pop();
    owner[block] = group;
    if (held + 1 < most) lightest.emplace(load + block_cost[block], held + 1, group);
  }
  for (std::size_t block = 0; block < owner.size(); ++block) {
    append(shares[owner[block]].runs, {.start = block * together, .count = together});
  }
}

void pad(Share& share, std::size_t rows, std::size_t together) {
  const std::size_t repeated = share.runs.empty() ? 0 : share.runs.front().start;
  share.padding = rows - total_rows(share.runs);
  for (std::size_t added = 0; added < share.padding; added += together) {
    append(share.runs, {.start = repeated, .count = together});
  }
}

std::size_t yield_per_row(std::span<const Share> shares, std::span<const std::size_t> yielded) {
  std::optional<std::size_t> ratio;
  for (std::size_t group = 0; group < shares.size(); ++group) {
    const std::size_t given = total_rows(shares[group].runs);
    if (!ratio && given > 0) ratio = yielded[group] / given;
    if (yielded[group] != given * ratio.value_or(0)) {
      throw BadInput(concat("group ", group, " turned ", given, " rows into ", yielded[group],
                            ". After padding or balancing, every row must yield the same whole number of "
                            "rows, or their order cannot be restored."));
    }
  }
  return ratio.value_or(0);
}

}  // namespace

std::size_t total_rows(const Runs& runs) {
  std::size_t total = 0;
  for (const Run& run : runs) total += run.count;
  return total;
}

std::vector<Share> cut(std::size_t rows, std::size_t groups, const CutOptions& options) {
  validate(rows, groups, options);
  const std::size_t blocks = rows / options.together;
  const std::size_t even_blocks = (blocks + groups - 1) / groups;
  std::vector<Share> shares(groups);
  if (options.cost) {
    deal_by_cost(shares, *options.cost, options.together,
                 options.uneven == Uneven::kAllow ? blocks : even_blocks);
  } else {
    deal_in_order(shares, blocks, options.together);
  }
  if (options.uneven == Uneven::kPad) {
    for (Share& share : shares) pad(share, even_blocks * options.together, options.together);
  }
  return shares;
}

Runs join(std::span<const Share> shares, std::span<const std::size_t> yielded) {
  invariant(shares.size() == yielded.size(), "every share has a result");
  const std::size_t ratio = yield_per_row(shares, yielded);
  std::vector<std::pair<std::size_t, Run>> by_input_row;
  for (std::size_t group = 0; group < shares.size(); ++group) {
    const std::size_t real = total_rows(shares[group].runs) - shares[group].padding;
    std::size_t position = 0;
    for (const Run& run : shares[group].runs) {
      const std::size_t count = std::min(run.count, real - position);
      by_input_row.emplace_back(run.start,
                                Run{.piece = group, .start = position * ratio, .count = count * ratio});
      position += count;
    }
  }
  std::ranges::sort(by_input_row, {}, [](const auto& entry) { return entry.first; });
  Runs joined;
  for (const auto& [row, run] : by_input_row) append(joined, run);
  return joined;
}

Runs select(const Runs& column, const Runs& wanted) {
  std::vector<std::size_t> ends;
  ends.reserve(column.size());
  for (const Run& run : column) ends.push_back((ends.empty() ? 0 : ends.back()) + run.count);

  Runs selected;
  for (const Run& want : wanted) {
    const std::size_t stop = want.start + want.count;
    auto index = static_cast<std::size_t>(std::ranges::upper_bound(ends, want.start) - ends.begin());
    for (std::size_t row = want.start; row < stop; row = ends[index++]) {
      if (index == column.size()) throw BadInput(concat("row ", row, " is past the end of its column"));
      const Run& run = column[index];
      append(selected, {.piece = run.piece,
                        .start = run.start + run.count - (ends[index] - row),
                        .count = std::min(stop, ends[index]) - row});
    }
  }
  return selected;
}

}  // namespace shoal::layout
