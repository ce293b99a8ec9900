// How one kind of target tensor is filled from one arrangement of sources. It is worked out once, for all the
// tensors that are laid out that way.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/layout/supply.h"

namespace shoal::layout {

// Where a source's shard meets a target's. Each replica of that shard has one.
struct Piece {
  std::uint32_t source = 0;
  std::uint32_t source_shard = 0;
  std::uint32_t target_shard = 0;
  std::uint32_t replica = 0;
  std::uint32_t replicas = 1;
  const Kind* source_kind = nullptr;
  Box box{};

  // This replica's share, if it has one. Replicas split a large piece, and alternate at a small one.
  [[nodiscard]] std::optional<Box> share(std::size_t rotation) const;
};

struct Pattern {
  // It has the pieces of the copies that the supply gives, but the faults of all.
  Pattern(const Holdings& holdings, const Supply& supply, const Holding& target, const Kind& wanted);

  [[nodiscard]] std::span<const Piece> pieces_from(std::uint32_t source) const;

  const Kind* kind;
  std::vector<Piece> pieces;  // in the order of their sources
  std::string fault;          // what follows a tensor's name; empty if each element has exactly one source
};

}  // namespace shoal::layout
