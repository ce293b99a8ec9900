#include "shoal/memory/payload.h"

#include <cstring>

#include "shoal/base/error.h"

// With arrays, the format is 64-bit words (zero, the number of parts, each part's size) and then the parts,
// each at a multiple of kAlignment. The head is the first part.
namespace shoal::memory {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kWord = sizeof(std::uint64_t);

std::span<std::byte> slice(std::span<std::byte> bytes, std::size_t offset, std::size_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) throw Error("a payload is cut short");
  return bytes.subspan(offset, size);
}

std::uint64_t word_at(std::span<std::byte> bytes, std::size_t index) {
  std::uint64_t word = 0;
  std::memcpy(&word, slice(bytes, index * kWord, kWord).data(), kWord);
  return word;
}

}  // namespace

Blob pack_payload(Allocator& allocator, std::span<const std::byte> head, std::span<const Gather> arrays) {
  invariant(!head.empty() && head[0] != std::byte{0}, "a head starts with a byte that is not zero");
  if (arrays.empty()) {
    Blob blob = allocator.allocate(head.size());
    std::memcpy(blob.view().bytes.data(), head.data(), head.size());
    return blob;
  }
  std::vector<std::uint64_t> table{0, arrays.size() + 1, head.size()};
  for (const Gather& array : arrays) table.push_back(array.bytes());
  std::size_t size = table.size() * kWord;
  for (const std::uint64_t part : std::span(table).subspan(2)) size = sys::round_up(size, kAlignment) + part;

  Blob blob = allocator.allocate(size);
  const View view = blob.view();
  std::memcpy(view.bytes.data(), table.data(), table.size() * kWord);
  const Payload places = parse_payload(view.bytes);
  std::memcpy(places.head.data(), head.data(), head.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].write(places.arrays[i].data());
  return blob;
}

std::size_t table_bytes(std::span<std::byte> bytes) {
  return bytes.empty() || bytes[0] != std::byte{0} ? 0 : (2 + word_at(bytes, 1)) * kWord;
}

Payload parse_payload(std::span<std::byte> bytes) {
  if (bytes.empty() || bytes[0] != std::byte{0}) return {.head = bytes, .arrays = {}};
  const std::uint64_t parts = word_at(bytes, 1);
  if (parts == 0 || parts > bytes.size() / kWord) throw Error("a payload has a damaged table");
  Payload payload;
  std::size_t offset = (2 + parts) * kWord;
  for (std::size_t index = 0; index < parts; ++index) {
    offset = sys::round_up(offset, kAlignment);
    const auto part = slice(bytes, offset, word_at(bytes, 2 + index));
    offset += part.size();
    if (index == 0) {
      payload.head = part;
    } else {
      payload.arrays.push_back(part);
    }
  }
  return payload;
}

}  // namespace shoal::memory
