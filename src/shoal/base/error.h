#pragma once

#include <source_location>
#include <stdexcept>
#include <string_view>

namespace shoal {

// Something outside the program went wrong: a peer, a limit, a system call.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The user asked for something that makes no sense. Nothing was done.
class BadInput : public Error {
 public:
  using Error::Error;
};

// What was wanted is on a host that has ended, or that cannot be reached.
class HostLost : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void abort_on_bug(std::string_view broken, std::source_location where);

// For Shoal's own invariants, in every build type. What a user or a peer can cause is an Error.
inline void invariant(bool holds, std::string_view what,
                      std::source_location where = std::source_location::current()) {
  if (!holds) [[unlikely]] {
    abort_on_bug(what, where);
  }
}

}  // namespace shoal
