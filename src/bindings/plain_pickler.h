#pragma once

#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>

#include "bindings/arrays.h"
#include "bindings/pickle_ops.h"
#include "shoal/base/noncopyable.h"

namespace shoal::bindings {

// The name of its dtype, if the value is a NumPy array of numbers and no more than that.
std::optional<nb::str> plain_dtype(nb::handle value);
// The caller keeps the array alive while this is used.
memory::Gather elements_of(nb::handle array);

// Pickles a value made of None, bools, 64-bit ints, floats, strings, bytes, lists, tuples, dicts and plain
// arrays. The result is an ordinary pickle of protocol 5, which every Python reads.
//
// It is faster than Python's pickler, and its pickles load faster, since it remembers only
// objects with more than one reference: no other can be met twice. It runs no Python code, so the value
// cannot change under it.
class PlainPickler : NonCopyable {
 public:
  ~PlainPickler() { PyMem_Free(bytes_); }

  // False if the value is not plain. Call it once.
  bool dump(nb::handle value);

  [[nodiscard]] std::span<const std::byte> head() const { return {bytes_, size_}; }
  [[nodiscard]] std::span<const memory::Gather> arrays() const { return arrays_; }

 private:
  using Op = PickleOp;

  bool save(PyObject* value, int depth);
  bool save_new(PyObject* value, int depth, std::uint32_t* place);
  bool save_int(PyObject* value);
  bool save_items(PyObject* sequence, int depth);
  bool save_entries(PyObject* dict, int depth);
  bool save_array(nb::handle array);
  bool save_text(PyObject* text);

  // False if the object has no place in the memo.
  bool recall(const void* object);
  void remember(std::uint32_t* place);
  bool open(Op empty, std::uint32_t* place);

  void put_int(std::int64_t number);
  void put_numpy(std::string_view name);
  void put_sized(Op if_short, Op if_long, std::string_view bytes);
  template <class... Parts>
  void put(Parts... parts);
  std::byte* extend(std::size_t size);

  std::byte* bytes_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
  std::pmr::monotonic_buffer_resource memo_memory_;
  std::pmr::unordered_map<const void*, std::uint32_t> memo_{&memo_memory_};
  std::uint32_t remembered_ = 0;
  std::vector<memory::Gather> arrays_;
  std::vector<nb::object> alive_;  // arrays are copied without the GIL
};

}  // namespace shoal::bindings
