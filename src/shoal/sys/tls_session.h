#pragma once

#include <sys/uio.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "shoal/sys/libssl.h"
#include "shoal/sys/link_key.h"

namespace shoal::sys {

// What one send or receive came to.
struct Moved {
  std::size_t bytes = 0;
  bool failed = false;  // rather than having to wait
  int error = 0;        // errno; zero if it failed at the end of the stream
};

// TLS 1.3 on a socket that another owns, with the link's key as a pre-shared key and fresh (EC)DHE. It never
// blocks: the handshake goes on within any call, as far as the other end allows. Thread-safe.
//
// The stream ends as TCP's does, with no close_notify, since a killed process sends none. So whatever is sent
// must show by itself where it ends.
class TlsSession : NonCopyable {
 public:
  // How much one key encrypts. AES-GCM's limit is 2^24.5 records (RFC 8446, 5.5), which weights do reach.
  static constexpr std::uint64_t kRecordsPerKey = 1U << 22U;

  // Throws an Error if there is no OpenSSL.
  TlsSession(int socket, LinkKey key, std::uint64_t records_per_key = kRecordsPerKey);
  ~TlsSession();

  // What it takes is encrypted at once, so the caller may change it. It takes nothing until the handshake is
  // over and all earlier records have left. With no parts, it only gets on with those two.
  Moved send(std::span<const iovec> parts);
  // Gives only bytes that have proved genuine. From the first that do not, both directions fail with EBADMSG.
  Moved receive(std::span<const iovec> parts);
  // Once this returns, the socket is never touched again.
  void let_go();

  [[nodiscard]] bool is_established() const { return is_established_; }
  // Records that the kernel has not yet taken.
  [[nodiscard]] bool has_unsent() const { return has_unsent_; }
  // Bytes that have left the kernel, so that poll() cannot see them.
  [[nodiscard]] bool has_unread() const { return has_unread_; }
  // Whether poll() should look for room.
  [[nodiscard]] bool wants_room(bool has_more) const { return has_unsent_ || (has_more && is_established_); }
  // Empty unless it has failed with EBADMSG.
  [[nodiscard]] std::string trouble() const;

 private:
  struct Callbacks;
  enum class Inflow : std::uint8_t { kFlowing, kDrained, kStarved };

  // These return false if nothing more can be done now.
  bool shake_hands();
  bool write_records();
  bool encrypt(const void* bytes, std::size_t size);

  // These give zero if they have nothing now.
  std::size_t read_records(std::span<char> into);
  std::size_t read_socket(std::span<char> into);
  [[nodiscard]] bool holds_input() const;
  void fail(std::string_view why);
  [[nodiscard]] Moved stopped(int socket_error, bool has_ended) const;

  const Libssl* ssl_;
  std::uint64_t records_per_key_;
  std::atomic<bool> is_established_ = false;
  std::atomic<bool> has_unsent_ = false;
  std::atomic<bool> has_unread_ = false;

  mutable std::mutex mutex_;  // over the rest
  int socket_;
  LinkKey key_;
  Libssl::Ssl* connection_ = nullptr;
  std::string records_;
  std::size_t records_sent_ = 0;
  std::uint64_t records_made_ = 0;
  std::unique_ptr<char[]> arrivals_;  // NOLINT(modernize-avoid-c-arrays): untouched pages cost nothing
  std::string_view unread_;           // of those
  Inflow inflow_ = Inflow::kFlowing;  // in the call that is under way
  bool has_ended_ = false;
  int read_error_ = 0;
  int write_error_ = 0;
  std::string trouble_;
};

}  // namespace shoal::sys
