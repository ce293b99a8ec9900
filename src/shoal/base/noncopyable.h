#pragma once

namespace shoal {

// For a class whose destructor gives something up, or that others point into. It cannot be moved either.
struct NonCopyable {
  NonCopyable() = default;
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;
};

struct Interface : NonCopyable {
  virtual ~Interface() = default;
};

}  // namespace shoal
