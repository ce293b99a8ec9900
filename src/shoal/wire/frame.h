#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "shoal/memory/blob.h"

namespace shoal::wire {

// Raise it with any change to a frame or a message.
inline constexpr std::uint16_t kVersion = 7;

// What a link carries. The link adds the version and the worker's incarnation.
struct Frame {
  std::uint16_t type = 0;
  std::uint64_t call = 0;
  std::uint64_t parent = 0;
  std::string body{};
  // Blobs in the arena. How their bytes reach the peer is the link's business.
  std::vector<memory::Blob> attachments{};

  // For a frame that travels inside another.
  static auto fields(auto& self) {
    return std::tie(self.type, self.call, self.parent, self.body, self.attachments);
  }
};

}  // namespace shoal::wire
