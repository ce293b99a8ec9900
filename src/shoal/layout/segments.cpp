#include "shoal/layout/segments.h"

#include <algorithm>

namespace shoal::layout {

Segments::Segments(const Reshard& plan, std::uint32_t source, std::uint32_t target, std::size_t most_bytes)
    : uses_(plan.uses_of(target)), source_(source), most_bytes_(most_bytes) {
  if (!uses_.empty()) pieces_ = uses_.front().pattern->pieces_from(source_);
  next_box();
}

void Segments::next_box() {
  for (box_.reset(); !box_; pieces_ = pieces_.subspan(1)) {
    while (pieces_.empty()) {
      if (uses_.size() <= 1) return;
      uses_ = uses_.subspan(1);
      pieces_ = uses_.front().pattern->pieces_from(source_);
    }
    piece_ = &pieces_.front();
    box_ = piece_->share(uses_.front().rotation);
  }
  // Whole inner axes while they fit, then part of one, then single indices.
  step_ = box_->extent;
  std::size_t room = most_bytes_ / uses_.front().pattern->kind->item_size;
  for (std::size_t axis = step_.size(); axis-- > 0; room /= box_->extent[axis])
    step_[axis] = std::clamp<std::size_t>(room, 1, step_[axis]);
  position_.assign(step_.size(), 0);
  cut();
}

void Segments::advance() {
  for (std::size_t axis = position_.size(); box_ && axis-- > 0; position_[axis] = 0) {
    position_[axis] += step_[axis];
    if (position_[axis] < box_->extent[axis]) {
      cut();
      return;
    }
  }
  next_box();
}

void Segments::skip_tensor() {
  pieces_ = {};
  next_box();
}

void Segments::cut() {
  if (!box_) return;
  segment_.tensor = uses_.front().tensor;
  segment_.source_shard = piece_->source_shard;
  segment_.target_shard = piece_->target_shard;
  segment_.source_kind = piece_->source_kind;
  segment_.target_kind = uses_.front().pattern->kind;
  segment_.from = segment_.to = segment_.extent = step_;
  for (std::size_t axis = 0; axis < step_.size(); ++axis) {
    const std::size_t start = box_->offset[axis] + position_[axis];
    segment_.from[axis] = start - segment_.source_kind->shards[segment_.source_shard].offset[axis];
    segment_.to[axis] = start - segment_.target_kind->shards[segment_.target_shard].offset[axis];
    segment_.extent[axis] = std::min(step_[axis], box_->extent[axis] - position_[axis]);
  }
}

}  // namespace shoal::layout
