// A payload is a blob that holds an opaque head (Python puts a pickle there) and the arrays it refers to.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shoal/memory/allocator.h"
#include "shoal/memory/copy.h"

namespace shoal::memory {

// With no arrays the payload is the head alone, so a head must not start with a zero byte.
Blob pack_payload(Allocator& allocator, std::span<const std::byte> head, std::span<const Gather> arrays);

struct Payload {
  std::span<std::byte> head;
  std::vector<std::span<std::byte>> arrays;  // each aligned for any element type, if the blob is in the arena
};

// Throws an Error if the bytes are not a payload.
Payload parse_payload(std::span<std::byte> bytes);
// How much of its start parse_payload() reads. This itself reads two words.
std::size_t table_bytes(std::span<std::byte> bytes);

}  // namespace shoal::memory
