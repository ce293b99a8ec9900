#include "shoal/memory/copy.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/error.h"
#include "shoal/memory/bulk_copy.h"

namespace shoal::memory {
namespace {

struct Axis {
  std::size_t size;
  std::ptrdiff_t to;
  std::ptrdiff_t from;
};

// A constant size lets the compiler turn memcpy into one move.
template <std::size_t Size>
void copy_items(std::byte* to, const std::byte* from, const Axis& axis) {
  for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(axis.size); ++i) {
    std::memcpy(to + (i * axis.to), from + (i * axis.from), Size);
  }
}

// Copies `chunk` contiguous bytes for every index of `axes`.
void copy_chunks(std::byte* to, const std::byte* from, std::span<const Axis> axes, std::size_t chunk) {
  if (axes.empty()) {
    bulk_copy(to, from, chunk);
    return;
  }
  const Axis& axis = axes.front();
  if (axes.size() == 1 && chunk == 2) {
    copy_items<2>(to, from, axis);
  } else if (axes.size() == 1 && chunk == 4) {
    copy_items<4>(to, from, axis);
  } else if (axes.size() == 1 && chunk == 8) {
    copy_items<8>(to, from, axis);
  } else {
    for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(axis.size); ++i) {
      copy_chunks(to + (i * axis.to), from + (i * axis.from), axes.subspan(1), chunk);
    }
  }
}

}  // namespace

std::size_t Array::bytes() const {
  std::size_t total = item_size;
  for (const std::size_t size : shape) total *= size;
  return total;
}

Array Array::packed_at(std::byte* place) const {
  Array packed{.data = place, .item_size = item_size, .shape = shape, .strides = strides};
  std::size_t stride = item_size;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    packed.strides[axis] = static_cast<std::ptrdiff_t>(stride);
  }
  return packed;
}

void copy(const Array& to, const Array& from) {
  if (to.shape != from.shape || to.item_size != from.item_size) {
    throw BadInput("arrays of different shapes or element sizes cannot be copied");
  }
  if (to.bytes() == 0) return;
  // Inner axes that are contiguous on both sides fold into one chunk.
  std::vector<Axis> axes;
  std::size_t chunk = to.item_size;
  for (std::size_t index = to.shape.size(); index-- > 0;) {
    const Axis axis{.size = to.shape[index], .to = to.strides[index], .from = from.strides[index]};
    if (axes.empty() && axis.to == static_cast<std::ptrdiff_t>(chunk) && axis.from == axis.to) {
      chunk *= axis.size;
    } else if (axis.size > 1) {
      axes.insert(axes.begin(), axis);
    }
  }
  copy_chunks(to.data, from.data, axes, chunk);
}

Gather::Gather(Array whole) : runs_{{.count = 1}}, bytes_(whole.bytes()) {
  // As the only row of an array with one more axis, which also covers arrays with no axes.
  whole.shape.insert(whole.shape.begin(), 1);
  whole.strides.insert(whole.strides.begin(), 0);
  pieces_.push_back(std::move(whole));
}

Gather::Gather(std::vector<Array> pieces, layout::Runs runs)
    : pieces_(std::move(pieces)), runs_(std::move(runs)) {
  for (const layout::Run& run : runs_) {
    if (run.piece >= pieces_.size() || pieces_[run.piece].shape.empty() ||
        run.start + run.count > pieces_[run.piece].shape[0]) {
      throw BadInput("a run of rows is outside its array");
    }
    const Array& piece = pieces_[run.piece];
    const Array& first = pieces_[runs_.front().piece];
    if (piece.item_size != first.item_size ||
        !std::ranges::equal(std::span(piece.shape).subspan(1), std::span(first.shape).subspan(1))) {
      throw BadInput("rows of different shapes or element sizes cannot be joined");
    }
    if (run.count > 0) bytes_ += piece.bytes() / piece.shape[0] * run.count;
  }
}

void Gather::write(std::byte* place) const {
  if (bytes_ == 0) return;
  Array rows;
  for (const layout::Run& run : runs_) {
    rows = pieces_[run.piece];
    rows.data += static_cast<std::ptrdiff_t>(run.start) * rows.strides[0];
    rows.shape[0] = run.count;
    copy(rows.packed_at(place), rows);
    place += rows.bytes();
  }
}

}  // namespace shoal::memory
