#include "shoal/wire/byte_ring.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/error.h"

namespace shoal::wire {

std::size_t ByteRing::write(std::string_view bytes) {
  auto& [written, front, read] = known_;
  if (written - read + bytes.size() > kSize || ((written - front) % kStretch) + bytes.size() >= kStretch) {
    read = read_.load();
    if (read == written) {
      front = written;
      front_.store(front, std::memory_order_relaxed);
    }
  }
  const std::size_t place = (written - front) % kSize;
  const std::size_t size = std::min<std::size_t>(bytes.size(), kSize - std::min(kSize, written - read));
  const std::size_t before_wrap = std::min<std::size_t>(size, kSize - place);
  std::memcpy(&data_[place], bytes.data(), before_wrap);
  std::memcpy(data_.data(), bytes.data() + before_wrap, size - before_wrap);
  written += size;
  written_.store(written, std::memory_order_release);
  return size;
}

bool ByteRing::read_into(std::string& buffer) {
  const std::uint64_t read = read_.load(std::memory_order_relaxed);
  const std::uint64_t size = written_.load(std::memory_order_acquire) - read;
  if (size == 0) return false;
  if (size > kSize) throw Error("a link's shared memory was overwritten");
  const std::size_t place = (read - front_.load(std::memory_order_relaxed)) % kSize;
  const std::size_t before_wrap = std::min<std::size_t>(size, kSize - place);
  buffer.append(&data_[place], before_wrap).append(data_.data(), size - before_wrap);
  read_.store(read + size);
  return true;
}

}  // namespace shoal::wire
