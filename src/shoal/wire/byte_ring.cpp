#include "shoal/wire/byte_ring.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/error.h"

namespace shoal::wire {

std::size_t ByteRing::write(std::string_view bytes) {
  const std::uint64_t written = written_.load(std::memory_order_relaxed);
  if (written - read_as_seen_ + bytes.size() > kSize ||
      (place_of(written) % kStretch) + bytes.size() >= kStretch) {
    read_as_seen_ = read_.load();
    if (read_as_seen_ == written) front_.store(written, std::memory_order_relaxed);
  }
  const std::size_t place = place_of(written);
  const std::size_t size =
      std::min<std::size_t>(bytes.size(), kSize - std::min(kSize, written - read_as_seen_));
  const std::size_t before_wrap = std::min<std::size_t>(size, kSize - place);
  std::memcpy(&data_[place], bytes.data(), before_wrap);
  std::memcpy(data_.data(), bytes.data() + before_wrap, size - before_wrap);
  written_.store(written + size, std::memory_order_release);
  return size;
}

bool ByteRing::read_into(std::string& buffer) {
  const std::uint64_t read = read_.load(std::memory_order_relaxed);
  const std::uint64_t size = written_.load(std::memory_order_acquire) - read;
  if (size == 0) return false;
  if (size > kSize) throw Error("a link's shared memory was overwritten");
  const std::size_t place = place_of(read);
  const std::size_t before_wrap = std::min<std::size_t>(size, kSize - place);
  buffer.append(&data_[place], before_wrap).append(data_.data(), size - before_wrap);
  read_.store(read + size);
  return true;
}

}  // namespace shoal::wire
