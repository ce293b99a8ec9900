#include "shoal/memory/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shoal/base/error.h"
#include "shoal/layout/box.h"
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

// Copies a run of elements that are contiguous on both sides, for every index of some axes.
struct Copier {
  void one_run(std::byte* to, const std::byte* from) const {
    if (options.cast.changes()) {
      convert(to, from, run, options.cast);
    } else if (options.cold_target) {
      stream_copy(to, from, run * item_size);
    } else {
      bulk_copy(to, from, run * item_size);
    }
  }

  void along(std::byte* to, const std::byte* from, const Axis& axis) const {
    switch (options.cast.changes() ? 0 : run * item_size) {
      case 1:
        copy_items<1>(to, from, axis);
        break;
      case 2:
        copy_items<2>(to, from, axis);
        break;
      case 4:
        copy_items<4>(to, from, axis);
        break;
      case 8:
        copy_items<8>(to, from, axis);
        break;
      default:
        for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(axis.size); ++i)
          one_run(to + (i * axis.to), from + (i * axis.from));
    }
  }

  // In a transpose, each element of a row is on a line of its own. Strips keep those lines in the cache until
  // the following rows have used them.
  void in_strips(std::byte* to, const std::byte* from, const Axis& rows, const Axis& columns) const {
    constexpr std::size_t kStrip = 32;
    for (std::size_t first = 0; first < columns.size; first += kStrip) {
      const Axis strip{
          .size = std::min(kStrip, columns.size - first), .to = columns.to, .from = columns.from};
      const auto column = static_cast<std::ptrdiff_t>(first);
      for (std::ptrdiff_t row = 0; row < static_cast<std::ptrdiff_t>(rows.size); ++row)
        along(to + (row * rows.to) + (column * strip.to), from + (row * rows.from) + (column * strip.from),
              strip);
    }
  }

  void over(std::byte* to, const std::byte* from, std::span<const Axis> axes) const {
    if (axes.empty()) {
      one_run(to, from);
    } else if (axes.size() == 1) {
      along(to, from, axes[0]);
    } else if (axes.size() == 2 && run == 1) {
      in_strips(to, from, axes[0], axes[1]);
    } else {
      for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(axes[0].size); ++i)
        over(to + (i * axes[0].to), from + (i * axes[0].from), axes.subspan(1));
    }
  }

  CopyOptions options;
  std::size_t item_size;  // the target's
  std::size_t run = 1;
};

}  // namespace

std::size_t Array::bytes() const { return item_size * layout::volume_of(shape); }

Array Array::packed_at(std::byte* place) const {
  Array packed{.data = place, .item_size = item_size, .shape = shape, .strides = strides};
  std::size_t stride = item_size;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    packed.strides[axis] = static_cast<std::ptrdiff_t>(stride);
  }
  return packed;
}

bool Array::is_packed(std::span<const std::size_t> extent) const {
  std::size_t stride = item_size;
  for (std::size_t axis = extent.size(); axis-- > 0; stride *= extent[axis]) {
    if (extent[axis] > 1 && std::cmp_not_equal(strides[axis], stride)) return false;
  }
  return true;
}

std::byte* Array::at(std::span<const std::size_t> index) const {
  std::byte* element = data;
  for (std::size_t axis = 0; axis < index.size(); ++axis)
    element += static_cast<std::ptrdiff_t>(index[axis]) * strides[axis];
  return element;
}

Array Array::part(std::span<const std::size_t> offset, std::span<const std::size_t> extent) const {
  return {.data = at(offset),
          .item_size = item_size,
          .shape = {extent.begin(), extent.end()},
          .strides = strides};
}

void copy(const Array& to, const Array& from, CopyOptions options) {
  const bool sizes_fit = options.cast.changes() ? to.item_size == size_of(options.cast.to) &&
                                                      from.item_size == size_of(options.cast.from)
                                                : to.item_size == from.item_size;
  if (to.shape != from.shape || !sizes_fit)
    throw BadInput("arrays of different shapes or element sizes cannot be copied");
  if (to.bytes() == 0) return;
  // Inner axes that are contiguous on both sides fold into one run.
  Copier copier{.options = options, .item_size = to.item_size};
  std::vector<Axis> axes;
  for (std::size_t index = to.shape.size(); index-- > 0;) {
    const Axis axis{.size = to.shape[index], .to = to.strides[index], .from = from.strides[index]};
    if (axes.empty() && std::cmp_equal(axis.to, copier.run * to.item_size) &&
        std::cmp_equal(axis.from, copier.run * from.item_size)) {
      copier.run *= axis.size;
    } else if (axis.size > 1) {
      axes.insert(axes.begin(), axis);
    }
  }
  copier.over(to.data, from.data, axes);
}

Gather::Gather(Array whole) : bytes_(whole.bytes()) {
  if (whole.is_packed()) {
    packed_ = whole.data;
    return;
  }
  runs_.push_back({.count = 1});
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
  if (packed_ != nullptr) bulk_copy(place, packed_, bytes_);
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
