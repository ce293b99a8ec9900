#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "shoal/sys/fd.h"

namespace shoal::sys {

std::size_t page_size();

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

// An anonymous file in memory. It is sparse: a page costs nothing until it is reserved or touched.
Fd memory_file(const char* name, std::uint64_t size);
// With all its pages reserved.
Fd reserved_file(const char* name, std::uint64_t size);

// Backs a range with memory now, so that a shortage is an Error here and not SIGBUS later.
void reserve(const Fd& file, std::uint64_t offset, std::uint64_t size);

// Gives a range's memory back to the system.
void discard(const Fd& file, std::uint64_t offset, std::uint64_t size) noexcept;

// Owns a mapping of a file.
class Mapping {
 public:
  enum class Writes : std::uint8_t { kShared, kPrivate, kNone };

  Mapping() = default;
  Mapping(const Fd& file, std::uint64_t offset, std::size_t size, Writes writes = Writes::kShared);
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }

  // Views the start as a structure for which all zeros is the initial state.
  template <class State>
  [[nodiscard]] State& as() const {
    return *reinterpret_cast<State*>(data());
  }

 private:
  std::span<std::byte> bytes_;
};

// Whether every page of this part of a private mapping is still the file's own. False if that cannot be told.
bool is_unwritten(std::span<const std::byte> bytes) noexcept;

// Maps `file` at `offset` over page-aligned bytes that already map it. False if the kernel refuses.
bool remap(std::span<std::byte> bytes, const Fd& file, std::uint64_t offset, Mapping::Writes writes) noexcept;

}  // namespace shoal::sys
