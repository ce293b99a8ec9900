#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace shoal {

// A value in shared memory with one writer, who never waits. There are two copies, so that a writer that is
// stopped or killed half way leaves a whole one.
template <class T>
class Published {
 public:
  void store(const T& value) {
    const std::uint64_t next = version_.load(std::memory_order_relaxed) + 1;
    const auto words = std::bit_cast<std::array<std::uint64_t, kWords>>(value);
    for (std::size_t word = 0; word < kWords; ++word)
      copies_[next % 2][word].store(words[word], std::memory_order_release);
    version_.store(next, std::memory_order_release);
  }

  [[nodiscard]] T load() const {
    std::array<std::uint64_t, kWords> words{};
    for (std::uint64_t before = version() + 1; before != version();) {
      before = version();
      for (std::size_t word = 0; word < kWords; ++word)
        words[word] = copies_[before % 2][word].load(std::memory_order_acquire);
    }
    return std::bit_cast<T>(words);
  }

  [[nodiscard]] std::uint64_t version() const { return version_.load(std::memory_order_acquire); }

 private:
  static constexpr std::size_t kWords = sizeof(T) / sizeof(std::uint64_t);

  std::atomic<std::uint64_t> version_;
  std::array<std::array<std::atomic<std::uint64_t>, kWords>, 2> copies_;
};

}  // namespace shoal
