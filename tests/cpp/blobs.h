// Blobs as strings, for the tests and their worker program.
#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "shoal/memory/allocator.h"
#include "shoal/memory/fetch.h"

namespace shoal::test {

// Too large to travel inside a frame, and a whole number of pages of any size.
inline constexpr std::size_t kLarge = 4 * limits::kInlineBytes;

inline std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::string text_of(const memory::Blob& blob) {
  memory::Fetch(blob).wait(kNever);
  return text_of(blob.view().bytes);
}

inline memory::Blob blob_of(memory::Allocator& allocator, std::string_view text) {
  memory::Blob blob = allocator.allocate(text.size());
  if (!text.empty()) std::memcpy(blob.view().bytes.data(), text.data(), text.size());
  return blob;
}

// Memory that went back to the system reads as zeros.
inline bool was_discarded(memory::ArenaFile& arena, memory::Extent extent) {
  return text_of(arena.map(extent).bytes) == std::string(extent.size, '\0');
}

}  // namespace shoal::test
