#pragma once

#include "shoal/layout/reshard.h"

namespace shoal::layout {

// A box that moves from a source's shard into a target's.
struct Segment {
  std::uint32_t tensor = 0;
  std::uint32_t source_shard = 0;
  std::uint32_t target_shard = 0;
  const Kind* source_kind = nullptr;
  const Kind* target_kind = nullptr;
  Sizes from{};  // its offset in the source's shard
  Sizes to{};    // and in the target's
  Sizes extent{};

  // In the target's type, in which it travels.
  [[nodiscard]] std::size_t bytes() const { return volume_of(extent) * target_kind->item_size; }
};

// All that one source sends to one target, in order, as segments of a bounded size. Both ends walk the same.
class Segments {
 public:
  Segments() = default;  // none
  Segments(const Reshard& plan, std::uint32_t source, std::uint32_t target, std::size_t most_bytes);

  // Null at the end. Valid until advance().
  [[nodiscard]] const Segment* current() const { return box_ ? &segment_ : nullptr; }
  void advance();
  // Passes over the rest of the current tensor.
  void skip_tensor();

 private:
  void next_box();
  void cut();

  std::span<const Reshard::Use> uses_;  // the current one first
  std::uint32_t source_ = 0;
  std::size_t most_bytes_ = 0;
  std::span<const Piece> pieces_;  // of the current use; those still to come
  const Piece* piece_ = nullptr;
  std::optional<Box> box_;
  Sizes step_;      // the extent of a full segment of this box
  Sizes position_;  // in the box
  Segment segment_;
};

}  // namespace shoal::layout
