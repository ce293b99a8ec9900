#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shoal/layout/rows.h"
#include "shoal/memory/cast.h"

namespace shoal::memory {

// An array in this process's memory, of any element type. Strides are in bytes, and may be zero or negative.
struct Array {
  std::byte* data = nullptr;
  std::size_t item_size = 1;
  std::vector<std::size_t> shape;
  std::vector<std::ptrdiff_t> strides;

  [[nodiscard]] std::size_t bytes() const;
  // The same shape and element size, laid out in row-major order at `place`.
  [[nodiscard]] Array packed_at(std::byte* place) const;
  [[nodiscard]] bool is_packed() const { return is_packed(shape); }
  // Whether a box of this extent is.
  [[nodiscard]] bool is_packed(std::span<const std::size_t> extent) const;
  [[nodiscard]] std::byte* at(std::span<const std::size_t> index) const;
  // A view of a box of it.
  [[nodiscard]] Array part(std::span<const std::size_t> offset, std::span<const std::size_t> extent) const;
};

struct CopyOptions {
  Cast cast{};
  bool cold_target = false;  // nobody will read it soon, so it is written past the cache
};

// Copies element by element. The two must not overlap. Throws BadInput if their shapes differ.
void copy(const Array& to, const Array& from, CopyOptions options = {});

// An array told as rows of other arrays, which agree in all but their first dimension.
class Gather {
 public:
  explicit Gather(Array whole);
  // Throws BadInput if the pieces disagree or a run is outside its piece.
  Gather(std::vector<Array> pieces, layout::Runs runs);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  // Writes it in row-major order.
  void write(std::byte* place) const;

 private:
  const std::byte* packed_ = nullptr;  // in place of pieces and runs, for one array that lies in order
  std::vector<Array> pieces_;
  layout::Runs runs_;
  std::size_t bytes_ = 0;
};

}  // namespace shoal::memory
