#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "shoal/base/limits.h"

namespace shoal::wire {

// A pipe in shared memory with one writer and one reader. All zeros is empty. Each side writes only its own
// counter, and only after the bytes, so a death at any point leaves it whole.
class ByteRing {
 public:
  // Returns how many bytes fitted.
  std::size_t write(std::string_view bytes);
  // Appends all that is waiting. Returns false if there was nothing.
  bool read_into(std::string& buffer);

  // The writer asks to be told of room, and then tries once more, since the reader may just have looked.
  void ask_for_room() { room_wanted_.store(true); }
  bool take_request_for_room() { return room_wanted_.load() && room_wanted_.exchange(false); }

 private:
  static constexpr std::size_t kCacheLine = 64;
  static constexpr std::size_t kSize = limits::kRingBytes;
  // Each time that it has written this much, the writer looks whether it can start again at the front.
  static constexpr std::size_t kStretch = 2 * limits::kKiB;

  // The writer's own copies, which spare it the cache lines that the reader uses.
  struct Known {
    std::uint64_t written;
    std::uint64_t front;
    std::uint64_t read;  // as last seen
  };

  alignas(kCacheLine) std::atomic<std::uint64_t> written_;
  // Which byte lies at the front. It changes only while the ring is empty, and keeps small messages on one
  // page and in the cache.
  std::atomic<std::uint64_t> front_;
  alignas(kCacheLine) std::atomic<std::uint64_t> read_;
  std::atomic<bool> room_wanted_;
  alignas(kCacheLine) Known known_;
  alignas(kCacheLine) std::array<char, kSize> data_;
};

}  // namespace shoal::wire
