#include "bindings/plain_pickler.h"

#include <bit>
#include <cstring>
#include <limits>
#include <utility>

namespace shoal::bindings {

namespace {

constexpr std::uint8_t kProtocol = 5;
constexpr int kDeepest = 32;
constexpr std::uint32_t kUnfinished = std::numeric_limits<std::uint32_t>::max();
constexpr std::string_view kArrayClass = "ndarray";
constexpr std::string_view kDtypeClass = "dtype";

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

bool is_ndarray(nb::handle value) { return std::strcmp(Py_TYPE(value.ptr())->tp_name, "numpy.ndarray") == 0; }

nb::object dtype_of(nb::handle array) {
  static const nb::handle name = interned("dtype");
  return nb::getattr(array, name);
}

std::optional<nb::str> name_if_plain(nb::handle dtype) {
  constexpr int kExtensionType = 2;
  static const nb::handle kind = interned("kind");
  static const nb::handle metadata = interned("metadata");
  static const nb::handle isbuiltin = interned("isbuiltin");
  static const nb::handle str = interned("str");
  const bool is_number = std::strpbrk(nb::str(nb::getattr(dtype, kind)).c_str(), "biufc") != nullptr;
  if (!is_number || !nb::getattr(dtype, metadata).is_none() ||
      nb::cast<int>(nb::getattr(dtype, isbuiltin)) == kExtensionType)
    return std::nullopt;
  return nb::str(nb::getattr(dtype, str));
}

memory::Array locate(nb::handle array) {
  Py_buffer view{};
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) < 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> released(&view, &PyBuffer_Release);
  return {.data = static_cast<std::byte*>(view.buf),
          .item_size = static_cast<std::size_t>(view.itemsize),
          .shape = {view.shape, view.shape + view.ndim},
          .strides = {view.strides, view.strides + view.ndim}};
}

}  // namespace

std::optional<nb::str> plain_dtype(nb::handle value) {
  return is_ndarray(value) ? name_if_plain(dtype_of(value)) : std::nullopt;
}

memory::Gather elements_of(nb::handle array) { return memory::Gather(locate(array)); }

std::byte* PlainPickler::extend(std::size_t size) {
  if (size > capacity_ - size_) [[unlikely]] {
    // Unlike a vector's, this memory is not cleared, and mostly grows without a copy.
    const std::size_t capacity = std::max<std::size_t>(256, (size_ + size) * 3 / 2);
    void* grown = PyMem_Realloc(bytes_, capacity);
    if (grown == nullptr) throw std::bad_alloc();
    bytes_ = static_cast<std::byte*>(grown);
    capacity_ = capacity;
  }
  return bytes_ + std::exchange(size_, size_ + size);
}

template <class... Parts>
void PlainPickler::put(Parts... parts) {
  static_assert(std::endian::native == std::endian::little);
  std::byte* place = extend((sizeof parts + ...));
  ((std::memcpy(place, &parts, sizeof parts), place += sizeof parts), ...);
}

void PlainPickler::put_sized(Op if_short, Op if_long, std::string_view bytes) {
  if (std::in_range<std::uint8_t>(bytes.size())) {
    put(if_short, static_cast<std::uint8_t>(bytes.size()));
  } else {
    put(if_long, std::uint64_t{bytes.size()});
  }
  std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
}

void PlainPickler::put_int(std::int64_t number) {
  if (std::in_range<std::uint8_t>(number)) {
    put(Op::kInt1, static_cast<std::uint8_t>(number));
  } else if (std::in_range<std::uint16_t>(number)) {
    put(Op::kInt2, static_cast<std::uint16_t>(number));
  } else if (std::in_range<std::int32_t>(number)) {
    put(Op::kInt4, static_cast<std::int32_t>(number));
  } else {
    put(Op::kLong, std::uint8_t{sizeof number}, number);
  }
}

void PlainPickler::put_numpy(std::string_view name) {
  if (recall(name.data())) return;
  put_sized(Op::kShortText, Op::kText, "numpy");
  put_sized(Op::kShortText, Op::kText, name);
  put(Op::kGlobal);
  remember(&memo_[name.data()]);
}

bool PlainPickler::recall(const void* object) {
  const auto found = memo_.find(object);
  if (found == memo_.end() || found->second == kUnfinished) return false;
  if (std::in_range<std::uint8_t>(found->second)) {
    put(Op::kShortGet, static_cast<std::uint8_t>(found->second));
  } else {
    put(Op::kGet, found->second);
  }
  return true;
}

void PlainPickler::remember(std::uint32_t* place) {
  if (place == nullptr) return;
  *place = remembered_++;
  put(Op::kMemoize);
}

// A container that may be inside itself is made first and filled later. Others load faster in one step.
bool PlainPickler::open(Op empty, std::uint32_t* place) {
  if (place == nullptr) return false;
  put(empty);
  remember(place);
  return true;
}

bool PlainPickler::dump(nb::handle value) {
  // One frame holds it all, so that a reader of a file need not ask for each opcode.
  put(Op::kProto, kProtocol, Op::kFrame, std::uint64_t{0});
  const std::size_t start = size_;
  if (!save(value.ptr(), kDeepest)) return false;
  put(Op::kStop);
  const std::uint64_t length = size_ - start;
  std::memcpy(bytes_ + start - sizeof length, &length, sizeof length);
  return true;
}

bool PlainPickler::save(PyObject* value, int depth) {
  if (PyLong_CheckExact(value)) return save_int(value);
  if (PyFloat_CheckExact(value)) {
    put(Op::kFloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(value))));
  } else if (value == Py_None) {
    put(Op::kNone);
  } else if (PyBool_Check(value)) {
    put(value == Py_True ? Op::kTrue : Op::kFalse);
  } else if (Py_REFCNT(value) == 1) {
    return save_new(value, depth, nullptr);
  } else if (!recall(value)) {
    const auto [entry, is_new] = memo_.emplace(value, kUnfinished);
    return is_new && save_new(value, depth, &entry->second);  // a tuple inside itself is left to Python
  }
  return true;
}

bool PlainPickler::save_new(PyObject* value, int depth, std::uint32_t* place) {
  if (depth == 0) return false;
  if (PyUnicode_CheckExact(value)) {
    if (!save_text(value)) return false;
  } else if (PyDict_CheckExact(value)) {
    const bool is_open = open(Op::kEmptyDict, place);
    if (!save_entries(value, depth - 1)) return false;
    put(is_open ? Op::kSetItems : Op::kDict);
    return true;
  } else if (PyList_CheckExact(value)) {
    const bool is_open = open(Op::kEmptyList, place);
    if (!save_items(value, depth - 1)) return false;
    put(is_open ? Op::kAppends : Op::kList);
    return true;
  } else if (PyTuple_CheckExact(value)) {
    if (!save_items(value, depth - 1)) return false;
    put(Op::kTuple);
  } else if (PyBytes_CheckExact(value)) {
    put_sized(Op::kShortBytes, Op::kBytes,
              {PyBytes_AS_STRING(value), static_cast<std::size_t>(PyBytes_GET_SIZE(value))});
  } else if (!is_ndarray(value) || !save_array(value)) {
    return false;
  }
  remember(place);
  return true;
}

bool PlainPickler::save_int(PyObject* value) {
  int overflow = 0;
  put_int(PyLong_AsLongLongAndOverflow(value, &overflow));
  return overflow == 0;
}

bool PlainPickler::save_text(PyObject* text) {
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (bytes == nullptr) {
    PyErr_Clear();  // it has a lone surrogate
    return false;
  }
  put_sized(Op::kShortText, Op::kText, {bytes, static_cast<std::size_t>(size)});
  return true;
}

bool PlainPickler::save_items(PyObject* sequence, int depth) {
  put(Op::kMark);
  const std::span items(PySequence_Fast_ITEMS(sequence),
                        static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence)));
  return std::ranges::all_of(items, [&](PyObject* item) { return save(item, depth); });
}

bool PlainPickler::save_entries(PyObject* dict, int depth) {
  put(Op::kMark);
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item) != 0;) {
    if (!save(key, depth) || !save(item, depth)) return false;
  }
  return true;
}

// As numpy.ndarray(shape, numpy.dtype(name), the next buffer).
bool PlainPickler::save_array(nb::handle array) {
  const nb::object dtype = dtype_of(array);
  std::optional<nb::str> name;
  if (!memo_.contains(dtype.ptr())) {
    name = name_if_plain(dtype);
    if (!name) return false;
  }
  memory::Array elements = locate(array);
  put_numpy(kArrayClass);
  put(Op::kMark, Op::kMark);
  for (const std::size_t length : elements.shape) put_int(static_cast<std::int64_t>(length));
  put(Op::kTuple);
  if (name) {
    put_numpy(kDtypeClass);
    put(Op::kMark);
    save_text(name->ptr());
    put(Op::kTuple, Op::kReduce);
    remember(&memo_[dtype.ptr()]);
  } else {
    recall(dtype.ptr());
  }
  put(Op::kNextBuffer, Op::kTuple, Op::kReduce);
  arrays_.emplace_back(std::move(elements));
  alive_.push_back(nb::borrow(array));
  return true;
}

}  // namespace shoal::bindings
