#include "bindings/small_unpickler.h"

#include <bit>
#include <cstring>
#include <span>

namespace shoal::bindings {
namespace {

using Op = PickleOp;

constexpr std::size_t kLongest = 1024;

bool set_items(nb::handle dict, std::span<const nb::object> items) {
  if (!PyDict_CheckExact(dict.ptr()) || items.size() % 2 != 0) return false;
  for (; !items.empty(); items = items.subspan(2)) {
    if (PyDict_SetItem(dict.ptr(), items[0].ptr(), items[1].ptr()) < 0) return false;
  }
  return true;
}

bool append_items(nb::handle list, std::span<const nb::object> items) {
  const auto append = [list](const nb::object& item) { return PyList_Append(list.ptr(), item.ptr()) == 0; };
  return PyList_CheckExact(list.ptr()) && std::ranges::all_of(items, append);
}

}  // namespace

nb::object SmallUnpickler::load(std::string_view pickle) {
  if (pickle.size() > kLongest) return {};
  left_ = pickle;
  stack_.clear();
  marks_.clear();
  texts_read_ = 0;
  for (Op op{}; take(op);) {
    if (op == Op::kStop && stack_.size() == 1 && marks_.empty()) return std::move(stack_.back());
    if (!step(op)) break;
  }
  PyErr_Clear();
  return {};
}

bool SmallUnpickler::step(Op op) {
  std::uint8_t byte = 0;
  std::uint64_t word = 0;
  switch (op) {
    case Op::kProto:
      return take(byte);
    case Op::kFrame:
      return take(word);
    case Op::kMemoize:  // a pickle that recalls anything is left to Python
      return true;
    case Op::kNone:
      return push(Py_NewRef(Py_None));
    case Op::kTrue:
    case Op::kFalse:
      return push(PyBool_FromLong(op == Op::kTrue ? 1 : 0));
    case Op::kInt1:
      return push_int<std::uint8_t>();
    case Op::kInt2:
      return push_int<std::uint16_t>();
    case Op::kInt4:
      return push_int<std::int32_t>();
    case Op::kLong:
      return take(byte) && byte == sizeof word && push_int<std::int64_t>();
    case Op::kFloat:
      return push_float();
    case Op::kShortText:
      return push_text();
    case Op::kEmptyList:
      return push(PyList_New(0));
    case Op::kEmptyDict:
      return push(PyDict_New());
    case Op::kMark:
      marks_.push_back(stack_.size());
      return true;
    default:
      return !marks_.empty() && close(op);
  }
}

bool SmallUnpickler::push(PyObject* made) {
  if (made != nullptr) stack_.push_back(nb::steal(made));
  return made != nullptr;
}

template <class Number>
bool SmallUnpickler::take(Number& number) {
  if (left_.size() < sizeof number) return false;
  std::memcpy(&number, left_.data(), sizeof number);
  left_.remove_prefix(sizeof number);
  return true;
}

template <class Number>
bool SmallUnpickler::push_int() {
  Number number = 0;
  return take(number) && push(PyLong_FromLongLong(number));
}

bool SmallUnpickler::push_float() {
  std::uint64_t bits = 0;
  return take(bits) && push(PyFloat_FromDouble(std::bit_cast<double>(__builtin_bswap64(bits))));
}

bool SmallUnpickler::push_text() {
  std::uint8_t size = 0;
  if (!take(size) || size > left_.size()) return false;
  const std::string_view bytes = left_.substr(0, size);
  left_.remove_prefix(size);
  Text& last = texts_.at(texts_read_++ % texts_.size());
  if (!last.object || last.bytes != bytes)
    last = {.bytes = bytes, .object = nb::steal(PyUnicode_DecodeUTF8(bytes.data(), size, nullptr))};
  return push(Py_XNewRef(last.object.ptr()));
}

// Takes the items since the last mark.
bool SmallUnpickler::close(Op op) {
  const std::size_t mark = marks_.back();
  marks_.pop_back();
  const std::span items = std::span(stack_).subspan(mark);
  nb::object made;
  if (op == Op::kTuple) {
    made = nb::steal(PyTuple_New(std::ssize(items)));
    if (!made) return false;
    for (Py_ssize_t index = 0; nb::object& item : items)
      PyTuple_SET_ITEM(made.ptr(), index++, item.release().ptr());
  } else if (op == Op::kList || op == Op::kDict) {
    made = nb::steal(op == Op::kList ? PyList_New(0) : PyDict_New());
    if (!made || !(op == Op::kList ? append_items : set_items)(made, items)) return false;
  } else if ((op != Op::kAppends && op != Op::kSetItems) || mark == 0 ||
             !(op == Op::kAppends ? append_items : set_items)(stack_[mark - 1], items)) {
    return false;
  }
  stack_.resize(mark);
  if (made) stack_.push_back(std::move(made));
  return true;
}

}  // namespace shoal::bindings
