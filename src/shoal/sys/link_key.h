#pragma once

#include <string>
#include <tuple>
#include <utility>

#include "shoal/sys/fd.h"

namespace shoal::sys {

// The paths of an OpenSSL that works, for an agent, which could not find Python's.
struct OpensslPaths {
  std::string ssl{};
  std::string crypto{};
  static auto fields(auto& self) { return std::tie(self.ssl, self.crypto); }
};

// What protects one connection between hosts. It comes from that connection's handshake.
struct LinkKey {
  std::string secret{};  // empty on a plain connection
  bool is_caller = false;
  OpensslPaths library{};
  static auto fields(auto& self) { return std::tie(self.secret, self.is_caller, self.library); }
};

// A connected socket that has carried nothing since its handshake. To give one to another process, put the
// key in a message and send the descriptor beside it.
struct Socket {
  Socket() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a descriptor alone is a plain socket
  Socket(Fd connected, LinkKey its_key = {}) : fd(std::move(connected)), key(std::move(its_key)) {}

  explicit operator bool() const { return static_cast<bool>(fd); }

  Fd fd;
  LinkKey key;
};

}  // namespace shoal::sys
