#include "shoal/memory/footprint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "shoal/base/limits.h"

namespace shoal::memory {
namespace {

struct Range {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t array;
};

// An array's bytes, as runs of one length at the offsets that some axes make. Their order does not matter.
struct Footprint {
  explicit Footprint(const Array& array)
      : start(reinterpret_cast<std::uintptr_t>(array.data)), run(array.item_size) {
    for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
      const auto stride = static_cast<std::size_t>(std::abs(array.strides[axis]));
      if (array.strides[axis] < 0) start -= stride * (array.shape[axis] - 1);
      if (array.shape[axis] > 1) axes.emplace_back(stride, array.shape[axis]);
    }
    std::ranges::sort(axes);
    for (; !axes.empty() && axes.front().first == run; axes.erase(axes.begin())) run *= axes.front().second;
    end = start + run;
    for (const auto& [stride, size] : axes) {
      may_overlap_itself = may_overlap_itself || stride < end - start;
      end += stride * (size - 1);
      runs *= size;
    }
  }

  [[nodiscard]] std::uintptr_t start_of(std::size_t index) const {
    std::uintptr_t at = start;
    for (const auto& [stride, size] : axes) at += stride * (std::exchange(index, index / size) % size);
    return at;
  }

  std::uintptr_t start;
  std::uintptr_t end = 0;
  std::size_t run;
  std::size_t runs = 1;
  bool may_overlap_itself = false;
  std::vector<std::pair<std::size_t, std::size_t>> axes;  // stride and size
};

std::optional<std::pair<std::size_t, std::size_t>> compare_runs(std::span<const Array> arrays,
                                                                std::span<const Range> suspects) {
  std::vector<Range> runs;
  for (const Range& suspect : suspects) {
    const Footprint footprint(arrays[suspect.array]);
    if (!footprint.axes.empty() && footprint.axes.front().first < footprint.run)
      return std::pair(suspect.array, suspect.array);
    if (suspects.size() == 1 && !footprint.may_overlap_itself) break;
    if (runs.size() + footprint.runs > limits::kOverlapRuns) continue;
    for (std::size_t index = 0; index < footprint.runs; ++index) {
      const std::uintptr_t start = footprint.start_of(index);
      runs.push_back({.start = start, .end = start + footprint.run, .array = suspect.array});
    }
  }
  std::ranges::sort(runs, {}, &Range::start);
  const auto first =
      std::ranges::adjacent_find(runs, [](const Range& a, const Range& b) { return b.start < a.end; });
  if (first == runs.end()) return std::nullopt;
  return std::minmax(first->array, std::next(first)->array);
}

// Each step can be undone, so a change in one word always shows.
std::uint64_t mix(std::uint64_t sum, const std::byte* word, std::size_t size) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, word, size);
  return std::rotl((sum ^ bits) * 0x9e37'79b9'7f4a'7c15U, 29);
}

}  // namespace

std::uint64_t checksum(const Array& array) {
  if (array.bytes() == 0) return 0;
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  std::array<std::uint64_t, 8> sums{};  // apart, so that their multiplications overlap
  const Footprint footprint(array);
  for (std::size_t index = 0; index < footprint.runs; ++index) {
    const auto* run = reinterpret_cast<const std::byte*>(footprint.start_of(index));  // NOLINT(*-int-to-ptr)
    std::size_t at = 0;
    while (at + sizeof sums <= footprint.run) {
      for (std::uint64_t& sum : sums) sum = mix(sum, run + std::exchange(at, at + kWord), kWord);
    }
    for (; at < footprint.run; at += kWord)
      sums[0] = mix(sums[0], run + at, std::min(kWord, footprint.run - at));
  }
  std::uint64_t total = 0;
  for (const std::uint64_t& sum : sums) total = mix(total, reinterpret_cast<const std::byte*>(&sum), kWord);
  return total;
}

std::vector<std::size_t> sample_places(std::size_t elements) {
  std::vector<std::size_t> places(std::min(elements, limits::kSampledElements));
  for (std::size_t index = 0; index < places.size(); ++index) {
    // One in each stretch, and not at its start, or all could lie in one column.
    const std::size_t stretch = elements / places.size();
    places[index] = (index * elements / places.size()) + (index * 0x9e37'79b1U % stretch);
  }
  return places;
}

std::uint64_t sample(const Array& array) {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  std::uint64_t digest = 0;
  for (std::size_t place : sample_places(array.bytes() / array.item_size)) {
    const std::byte* element = array.data;
    for (std::size_t axis = array.shape.size(); axis-- > 0; place /= array.shape[axis])
      element += static_cast<std::ptrdiff_t>(place % array.shape[axis]) * array.strides[axis];
    for (std::size_t at = 0; at < array.item_size; at += kWord)
      digest = mix(digest, element + at, std::min(kWord, array.item_size - at));
  }
  return digest;
}

std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<const Array> arrays) {
  std::vector<Range> spans;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    if (arrays[index].bytes() == 0) continue;
    const Footprint footprint(arrays[index]);
    spans.push_back({.start = footprint.start, .end = footprint.end, .array = index});
  }
  std::ranges::sort(spans, {}, &Range::start);
  for (auto first = spans.begin(); first != spans.end();) {
    auto last = first;
    for (std::uintptr_t end = first->end; last != spans.end() && last->start < end; ++last)
      end = std::max(end, last->end);
    if (const auto found = compare_runs(arrays, {first, last})) return found;
    first = last;
  }
  return std::nullopt;
}

}  // namespace shoal::memory
