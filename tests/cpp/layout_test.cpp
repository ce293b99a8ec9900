#include <algorithm>
#include <limits>
#include <numeric>

#include "shoal/layout/rows.h"
#include "support.h"

namespace shoal::test {
namespace {

using layout::CutOptions;
using layout::Runs;
using layout::Share;
using layout::Uneven;
using Rows = std::vector<std::size_t>;

Rows first_rows(std::size_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

Rows gather(const std::vector<Rows>& pieces, const Runs& runs) {
  Rows rows;
  for (const layout::Run& run : runs) {
    for (std::size_t i = 0; i < run.count; ++i) rows.push_back(pieces.at(run.piece).at(run.start + i));
  }
  return rows;
}

Rows sizes_of(const std::vector<Share>& shares) {
  Rows sizes;
  for (const Share& share : shares) sizes.push_back(layout::total_rows(share.runs));
  return sizes;
}

CutOptions options_of(Uneven uneven, std::size_t together = 1) {
  return {.uneven = uneven, .together = together, .cost = std::nullopt};
}

CutOptions costing(std::vector<double> cost) { return {.cost = std::move(cost)}; }

struct RandomCut {
  explicit RandomCut(Random& random)
      : options(options_of(static_cast<Uneven>(random.between(0, 2)), random.between(1, 4))),
        groups(random.between(1, 9)),
        rows(options.together *
             (options.uneven == Uneven::kError ? groups * random.between(0, 4) : random.between(0, 30))) {
    if (random.one_in(2)) {
      for (double& cost : options.cost.emplace(rows)) cost = static_cast<double>(random.between(0, 20));
    }
    shares = layout::cut(rows, groups, options);
  }

  [[nodiscard]] Rows given(const Share& share) const { return gather({first_rows(rows)}, share.runs); }

  [[nodiscard]] Rows real(const Share& share) const {
    Rows kept = given(share);
    kept.resize(kept.size() - share.padding);
    return kept;
  }

  CutOptions options;
  std::size_t groups;
  std::size_t rows;
  std::vector<Share> shares;
};

TEST(Cut, EveryRowLandsInOneShareInAscendingOrder) {
  for_seeds(2000, [](Random& random) {
    const RandomCut cut(random);
    ASSERT_EQ(cut.shares.size(), cut.groups);
    Rows all;
    for (const Share& share : cut.shares) {
      const Rows real = cut.real(share);
      EXPECT_TRUE(std::ranges::is_sorted(real));
      all.insert(all.end(), real.begin(), real.end());
    }
    std::ranges::sort(all);
    EXPECT_EQ(all, first_rows(cut.rows));
  });
}

TEST(Cut, BlocksStayWholeEvenAsPadding) {
  for_seeds(2000, [](Random& random) {
    const RandomCut cut(random);
    const std::size_t together = cut.options.together;
    for (const Share& share : cut.shares) {
      const Rows given = cut.given(share);
      ASSERT_EQ(given.size() % together, 0U);
      for (std::size_t i = 0; i < given.size(); ++i) {
        EXPECT_EQ(given[i], (given[i - (i % together)] / together * together) + (i % together));
      }
    }
  });
}

TEST(Cut, SharesAreAsEvenAsAsked) {
  for_seeds(2000, [](Random& random) {
    const RandomCut cut(random);
    const auto [least, most] = std::ranges::minmax(sizes_of(cut.shares));
    if (cut.options.uneven != Uneven::kAllow) {
      EXPECT_EQ(least, most);
      EXPECT_LT(most * cut.groups, cut.rows + (cut.groups * cut.options.together)) << "too much padding";
    } else if (!cut.options.cost) {
      EXPECT_LE(most - least, cut.options.together);
    }
    if (cut.options.uneven != Uneven::kPad) {
      for (const Share& share : cut.shares) EXPECT_EQ(share.padding, 0U);
    }
  });
}

TEST(Cut, CostsDifferByAtMostTheDearestRow) {
  for_seeds(1000, [](Random& random) {
    std::vector<double> cost(random.between(1, 40));
    for (double& value : cost) value = static_cast<double>(random.between(0, 100));
    std::vector<double> loads;
    for (const Share& share : layout::cut(cost.size(), random.between(1, 8), costing(cost))) {
      double& load = loads.emplace_back();
      for (const std::size_t row : gather({first_rows(cost.size())}, share.runs)) load += cost[row];
    }
    EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), std::ranges::max(cost));
  });
}

TEST(Cut, TheFirstGroupsTakeTheRemainder) {
  EXPECT_EQ(sizes_of(layout::cut(10, 4, {})), (Rows{3, 3, 2, 2}));
  EXPECT_EQ(sizes_of(layout::cut(2, 4, {})), (Rows{1, 1, 0, 0}));
  EXPECT_EQ(layout::cut(10, 4, {})[2].runs, (Runs{{.start = 6, .count = 2}}));
}

TEST(Cut, RefusesNonsense) {
  const auto refusal = [](std::size_t rows, std::size_t groups, const CutOptions& options) {
    return error_of<BadInput>([&] { layout::cut(rows, groups, options); });
  };
  EXPECT_TRUE(has(refusal(4, 0, {}), "no groups"));
  EXPECT_TRUE(has(refusal(4, 2, options_of(Uneven::kAllow, 0)), "at least 1"));
  EXPECT_TRUE(has(refusal(5, 2, options_of(Uneven::kAllow, 2)), "5 rows do not form whole blocks"));
  EXPECT_TRUE(has(refusal(6, 2, options_of(Uneven::kError, 2)), "do not divide evenly over 2"));
  EXPECT_TRUE(has(refusal(3, 2, costing({1, 2})), "2 values for 3 rows"));
  using Limits = std::numeric_limits<double>;
  for (const double bad : {-1.0, Limits::infinity(), Limits::quiet_NaN()}) {
    EXPECT_TRUE(has(refusal(2, 2, costing({1, bad})), "cost of row 1"));
  }
}

TEST(Join, RestoresTheOrderAndDropsPadding) {
  for_seeds(2000, [](Random& random) {
    const RandomCut cut(random);
    const std::size_t yield = random.between(0, 3);
    std::vector<Rows> results;
    Rows yielded;
    for (const Share& share : cut.shares) {
      Rows& result = results.emplace_back();
      for (const std::size_t row : cut.real(share)) {
        for (std::size_t copy = 0; copy < yield; ++copy) result.push_back((row * yield) + copy);
      }
      result.insert(result.end(), share.padding * yield, std::numeric_limits<std::size_t>::max());
      yielded.push_back(result.size());
    }
    EXPECT_EQ(gather(results, layout::join(cut.shares, yielded)), first_rows(cut.rows * yield));
  });
}

TEST(Join, RefusesYieldsThatDiffer) {
  const auto shares = layout::cut(3, 2, options_of(Uneven::kPad));
  EXPECT_TRUE(has(error_of<BadInput>([&] { layout::join(shares, Rows{4, 2}); }), "group 1 turned 2 rows"));
  EXPECT_THROW(layout::join(shares, Rows{3, 3}), BadInput);
  EXPECT_THROW(layout::join(layout::cut(1, 2, {}), Rows{1, 1}), BadInput) << "rows out of nothing";
}

Runs random_runs(Random& random, const std::vector<Rows>& pieces) {
  Runs runs(random.between(0, 6));
  for (layout::Run& run : runs) {
    run.piece = random.between(0, pieces.size() - 1);
    run.start = random.between(0, pieces[run.piece].size());
    run.count = random.between(0, pieces[run.piece].size() - run.start);
  }
  return runs;
}

TEST(Select, IsTheSameAsGatheringTwice) {
  for_seeds(2000, [](Random& random) {
    std::vector<Rows> pieces(random.between(1, 4));
    std::size_t next = 0;
    for (Rows& piece : pieces) {
      for (std::size_t left = random.between(0, 8); left > 0; --left) piece.push_back(next++);
    }
    const Runs column = random_runs(random, pieces);
    const std::vector<Rows> whole{gather(pieces, column)};
    const Runs wanted = random_runs(random, whole);
    EXPECT_EQ(gather(pieces, layout::select(column, wanted)), gather(whole, wanted));
  });
}

TEST(Select, RefusesRowsPastTheEnd) {
  EXPECT_THROW(layout::select({{.count = 3}}, {{.start = 2, .count = 2}}), BadInput);
  EXPECT_THROW(layout::select({}, {{.count = 1}}), BadInput);
}

}  // namespace
}  // namespace shoal::test
