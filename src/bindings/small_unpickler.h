#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/pickle_ops.h"

namespace shoal::bindings {

// Reads the results of many ranks in turn, if each is a few numbers and strings in lists, tuples and dicts.
// Python's unpickler takes several times as long to set itself up as to read one of those.
class SmallUnpickler {
 public:
  // Null if the pickle is not of that kind. Its bytes must outlive this.
  nb::object load(std::string_view pickle);

 private:
  struct Text {
    std::string_view bytes{};
    nb::object object{};
  };

  // Each of these is false if the pickle is one for Python to read, or to find fault with.
  bool step(PickleOp op);
  bool push(PyObject* made);
  template <class Number>
  bool take(Number& number);
  template <class Number>
  bool push_int();
  bool push_float();
  bool push_text();
  bool close(PickleOp op);

  std::string_view left_;
  std::vector<nb::object> stack_;
  std::vector<std::size_t> marks_;
  std::array<Text, 32> texts_;  // the last pickle's, in order, since ranks mostly have the same keys
  std::size_t texts_read_ = 0;
};

}  // namespace shoal::bindings
