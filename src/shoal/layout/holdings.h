// What ranks hold of a model. Tensors that are laid out alike share one Kind, and ranks that list the same
// tensors share one Table, so that a model of many experts on many ranks stays small.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/layout/box.h"

namespace shoal::layout {

struct Kind {
  std::string dtype;
  std::size_t item_size = 1;
  Sizes shape{};              // of the whole tensor
  std::vector<Box> shards{};  // what the rank has of it
};

struct Entry {
  static constexpr std::int32_t kNoTie = -1;

  std::string name;
  std::uint32_t kind = 0;
  std::int32_t tie = kNoTie;  // the first entry that has the same memory, if that is known
};

using Table = std::vector<Entry>;

struct Holding {
  std::string label;  // "trainer[3]"
  std::uint32_t table = 0;
  std::vector<Kind> kinds{};
};

struct Holdings {
  std::vector<Table> tables{};
  std::string source_name{};
  std::vector<Holding> sources{};
  std::vector<Holding> targets{};  // one for each group of ranks that hold the same
};

}  // namespace shoal::layout
