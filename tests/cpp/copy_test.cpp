// Strided copies, and the payloads that they fill.
#include "shoal/memory/copy.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "shoal/memory/bulk_copy.h"
#include "shoal/memory/payload.h"
#include "support.h"

namespace shoal::test {
namespace {

using memory::Array;
using memory::Gather;
using Shape = std::vector<std::size_t>;

std::span<std::byte> bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// Random bytes, seen with the axes in any order, with gaps, backwards, or repeated if `may_repeat`.
class Strided {
 public:
  Strided(Random& random, const Shape& shape, std::size_t item_size, bool may_repeat)
      : strides_(shape.size()), shape_(shape), item_size_(item_size) {
    Shape inner_first(shape.size());
    std::iota(inner_first.rbegin(), inner_first.rend(), 0);
    if (shape.size() > 1 && random.one_in(2)) {
      std::swap(inner_first[0], inner_first[random.between(1, shape.size() - 1)]);
    }
    std::size_t extent = item_size;
    for (const std::size_t axis : inner_first) {
      if (may_repeat && random.one_in(6)) continue;
      const std::size_t stride = extent * (random.one_in(4) ? 2 : 1);
      const std::size_t size = std::max<std::size_t>(shape[axis], 1);
      const bool backwards = random.one_in(5);
      strides_[axis] = static_cast<std::ptrdiff_t>(stride) * (backwards ? -1 : 1);
      if (backwards) origin_ += stride * (size - 1);
      extent = stride * size;
    }
    storage_ = random.bytes(extent);
  }

  Array array() {
    return {
        .data = &bytes_of(storage_)[origin_], .item_size = item_size_, .shape = shape_, .strides = strides_};
  }

  // The slow and obvious way to the elements, in row-major order.
  std::string elements() {
    std::string all;
    for (const std::size_t offset : offsets()) all += storage_.substr(offset, item_size_);
    return all;
  }

  // The storage as it would be with these elements.
  std::string storage_with(const std::string& elements) {
    std::string changed = storage_;
    std::size_t index = 0;
    for (const std::size_t offset : offsets())
      elements.copy(&changed[offset], item_size_, item_size_ * index++);
    return changed;
  }

  [[nodiscard]] const std::string& storage() const { return storage_; }

 private:
  Shape offsets() {
    Shape all(array().bytes() / item_size_, origin_);
    for (std::size_t index = 0; index < all.size(); ++index) {
      std::size_t rest = index;
      for (std::size_t axis = shape_.size(); axis-- > 0; rest /= shape_[axis]) {
        all[index] += rest % shape_[axis] * static_cast<std::size_t>(strides_[axis]);
      }
    }
    return all;
  }

  std::vector<std::ptrdiff_t> strides_;
  Shape shape_;
  std::size_t item_size_;
  std::size_t origin_ = 0;
  std::string storage_;
};

Shape random_shape(Random& random, std::size_t most_axes) {
  Shape shape(random.between(0, most_axes));
  for (std::size_t& size : shape) size = random.one_in(20) ? 0 : random.between(1, 5);
  return shape;
}

std::size_t random_item_size(Random& random) {
  return std::array<std::size_t, 6>{1, 2, 3, 4, 8, 16}.at(random.between(0, 5));
}

Array flat(std::string& text) {
  return {.data = bytes_of(text).data(), .shape = {text.size()}, .strides = {1}};
}

std::string written(const Gather& gather) {
  std::string place(gather.bytes(), '?');
  gather.write(bytes_of(place).data());
  return place;
}

TEST(Copy, MovesEveryElementAndTouchesNothingElse) {
  for_seeds(3000, [](Random& random) {
    const Shape shape = random_shape(random, 4);
    const std::size_t item_size = random_item_size(random);
    Strided from(random, shape, item_size, true);
    Strided to(random, shape, item_size, false);
    const std::string expected = to.storage_with(from.elements());
    memory::copy(to.array(), from.array());
    EXPECT_EQ(to.storage(), expected);
  });
}

TEST(Copy, MovesLargeBlocksOfAnySizeAndAlignment) {
  // A prime length, so that a misplaced block shows.
  const std::string pattern = Random(0).bytes(65521);
  std::string source;
  while (source.size() < 20 * limits::kMiB) source += pattern;
  Random random(1);
  for (std::size_t most = source.size(); most > limits::kInlineBytes; most /= 4) {
    const std::size_t size = most - random.between(64, 5000);
    const std::size_t start = random.between(0, 63);
    std::string from = source.substr(0, size);
    std::string to(size + 128, '?');
    memory::copy(flat(from).packed_at(&bytes_of(to)[start]), flat(from));
    const std::string expected = std::string(start, '?') + from + std::string(128 - start, '?');
    EXPECT_TRUE(to == expected) << size;
    std::ranges::fill(to, '?');
    memory::stream_copy(&bytes_of(to)[start], bytes_of(from).data(), size, memory::Vectors::kBaseline);
    EXPECT_TRUE(to == expected) << size;
  }
}

TEST(Copy, RefusesArraysThatDiffer) {
  std::string four = "abcd";
  std::string five = "efghi";
  Array wide = flat(four);
  wide.item_size = 2;
  EXPECT_THROW(memory::copy(flat(four), flat(five)), BadInput);
  EXPECT_THROW(memory::copy(flat(four), wide), BadInput);
  EXPECT_EQ(four, "abcd");
}

TEST(Gather, PacksAWholeArray) {
  for_seeds(1000, [](Random& random) {
    const Shape shape = random_shape(random, 4);
    Strided whole(random, shape, random_item_size(random), true);
    EXPECT_EQ(written(Gather(whole.array())), whole.elements());
  });
}

TEST(Gather, JoinsRowsOfSeveralArrays) {
  for_seeds(1000, [](Random& random) {
    constexpr std::size_t kPieces = 3;
    Shape shape = random_shape(random, 2);
    const std::size_t item_size = random_item_size(random);
    const std::size_t row_bytes = std::reduce(shape.begin(), shape.end(), item_size, std::multiplies());
    shape.insert(shape.begin(), 0);
    std::vector<Strided> pieces;
    pieces.reserve(kPieces);
    std::vector<Array> arrays(kPieces);
    for (Array& array : arrays) {
      shape[0] = random.between(0, 6);
      array = pieces.emplace_back(random, shape, item_size, true).array();
    }
    layout::Runs runs(random.between(0, 5));
    std::string expected;
    for (layout::Run& run : runs) {
      run.piece = random.between(0, kPieces - 1);
      run.start = random.between(0, arrays[run.piece].shape[0]);
      run.count = random.between(0, arrays[run.piece].shape[0] - run.start);
      expected += pieces[run.piece].elements().substr(run.start * row_bytes, run.count * row_bytes);
    }
    EXPECT_EQ(written(Gather(arrays, runs)), expected);
  });
}

TEST(Gather, RefusesRowsThatAreAbsentOrUnlike) {
  std::string text = "abcd";
  const Array row = flat(text);
  const Array square{.data = row.data, .shape = {2, 2}, .strides = {2, 1}};
  const Array scalar{.data = row.data, .shape = {}, .strides = {}};
  EXPECT_THROW(Gather({row}, {{.start = 3, .count = 2}}), BadInput);
  EXPECT_THROW(Gather({row}, {{.piece = 1, .count = 1}}), BadInput);
  EXPECT_THROW(Gather({scalar}, {{.count = 1}}), BadInput);
  EXPECT_THROW(Gather({row, square}, {{.count = 1}, {.piece = 1, .count = 1}}), BadInput);
}

memory::Blob pack(std::string head, std::vector<std::string> arrays) {
  std::vector<Gather> gathers;
  gathers.reserve(arrays.size());
  for (std::string& array : arrays) gathers.emplace_back(flat(array));
  return memory::pack_payload(*std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0),
                              bytes_of(head), gathers);
}

TEST(Payload, KeepsItsPartsAndAlignsThemInTheArena) {
  for_seeds(100, [](Random& random) {
    const std::string head = "h" + random.bytes(random.between(0, 200));
    std::vector<std::string> arrays(random.between(0, 4));
    for (std::string& array : arrays) array = random.bytes(random.between(0, random.one_in(4) ? kLarge : 3));
    const memory::Blob blob = pack(head, arrays);
    const memory::View view = blob.view();
    const memory::Payload payload = memory::parse_payload(view.bytes);
    EXPECT_EQ(text_of(payload.head), head);
    ASSERT_EQ(payload.arrays.size(), arrays.size());
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      EXPECT_TRUE(text_of(payload.arrays[i]) == arrays[i]);
      EXPECT_TRUE(!blob.lease() || reinterpret_cast<std::uintptr_t>(payload.arrays[i].data()) % 16 == 0);
    }
  });
}

TEST(Payload, WithoutArraysIsItsHeadAlone) { EXPECT_EQ(text_of(pack("head", {})), "head"); }

TEST(Payload, RefusesEveryTruncation) {
  const std::string whole = text_of(pack("head", {"first", "second"}));
  for (std::size_t size = 1; size < whole.size(); ++size) {
    std::string cut = whole.substr(0, size);
    EXPECT_THROW(memory::parse_payload(bytes_of(cut)), Error) << size;
  }
}

TEST(Payload, RefusesAnAbsurdTable) {
  const std::string whole = text_of(pack("head", {"array"}));
  for (const std::size_t word : {1U, 2U, 3U}) {
    std::string damaged = std::string(whole).replace(word * 8, 8, 8, '\xff');
    EXPECT_THROW(memory::parse_payload(bytes_of(damaged)), Error) << word;
  }
}

}  // namespace
}  // namespace shoal::test
