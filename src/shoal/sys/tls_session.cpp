#include "shoal/sys/tls_session.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::sys {
namespace {

constexpr std::size_t kRecordBytes = 16 * limits::kKiB;  // TLS's most
// For one system call. Far more would leave the cache between the cipher and the kernel's copy.
constexpr std::size_t kBatchBytes = 128 * limits::kKiB;
constexpr std::size_t kTurnBytes = limits::kMiB;  // for one send(), so that other connections get theirs

constexpr std::string_view kIdentity = "shoal";
constexpr const char* kSuiteName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<Libssl::Byte, 2> kSuiteNumber{0x13, 0x01};

// From OpenSSL's headers.
constexpr int kTls13 = 0x0304;
constexpr int kSetMinProtoVersion = 123;
constexpr int kSetMaxProtoVersion = 124;
constexpr int kSetSessCacheMode = 44;
constexpr std::uint64_t kAllowNoDheKex = 1U << 10U;
constexpr std::uint64_t kNoTicket = 1U << 14U;
constexpr std::uint64_t kMiddleboxCompat = 1U << 20U;
constexpr int kVerifyPeer = 1;
constexpr int kKeyUpdateNotRequested = 0;
constexpr int kBioSourceSink = 0x0400;
constexpr int kBioFlush = 11;
constexpr int kBioRetryRead = 0x01 | 0x08;

std::string peer_of(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> text{};
  auto* any = reinterpret_cast<sockaddr*>(&address);
  const bool is_known = ::getpeername(socket, any, &size) == 0 && address.ss_family != AF_UNIX &&
                        ::getnameinfo(any, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  return is_known ? text.data() : "another host";
}

// Hands out a run of parts as records. Small parts are put together, since each record has a fixed cost.
class RecordCutter {
 public:
  explicit RecordCutter(std::span<const iovec> parts) : parts_(parts) {}

  // Empty at the end.
  std::string_view next() {
    const std::string_view first = take(kRecordBytes);
    if (first.size() == kRecordBytes || parts_.empty()) return first;
    std::size_t size = 0;
    for (std::string_view piece = first; !piece.empty(); piece = take(kRecordBytes - size))
      size += piece.copy(&joined_[size], piece.size());
    return {joined_.data(), size};
  }

 private:
  std::string_view take(std::size_t most) {
    std::string_view piece;
    while (piece.empty() && most > 0 && !parts_.empty()) {
      const iovec& part = parts_.front();
      piece = std::string_view(static_cast<const char*>(part.iov_base), part.iov_len).substr(taken_, most);
      taken_ += piece.size();
      if (taken_ < part.iov_len) continue;
      parts_ = parts_.subspan(1);
      taken_ = 0;
    }
    return piece;
  }

  std::span<const iovec> parts_;
  std::size_t taken_ = 0;  // of the first
  std::array<char, kRecordBytes> joined_;
};

}  // namespace

// What all sessions share. OpenSSL reaches the socket only through these, so that records leave in batches,
// and with no SIGPIPE.
struct TlsSession::Callbacks {
  static const Callbacks& get() {
    static const Callbacks made(Libssl::load());
    return made;
  }

  explicit Callbacks(const Libssl& ssl)
      : context(ssl.ctx_new(ssl.tls_method())), bio(ssl.bio_meth_new(kBioSourceSink, "shoal")) {
    if (context == nullptr || bio == nullptr || ssl.ctx_set_ciphersuites(context, kSuiteName) != 1 ||
        ssl.ctx_ctrl(context, kSetMinProtoVersion, kTls13, nullptr) != 1 ||
        ssl.ctx_ctrl(context, kSetMaxProtoVersion, kTls13, nullptr) != 1)
      throw Error(concat(ssl.paths().ssl, " cannot do TLS 1.3 with ", kSuiteName, ": ", ssl.take_error()));
    ssl.ctx_ctrl(context, kSetSessCacheMode, 0, nullptr);
    ssl.ctx_set_options(context, kNoTicket);
    ssl.ctx_set_num_tickets(context, 0);
    ssl.ctx_clear_options(context, kAllowNoDheKex | kMiddleboxCompat);
    ssl.ctx_set_psk_use_session_callback(context, offer_key);
    ssl.ctx_set_psk_find_session_callback(context, find_key);
    ssl.bio_meth_set_read(bio, read);
    ssl.bio_meth_set_write(bio, write);
    ssl.bio_meth_set_ctrl(bio, [](Libssl::Bio* /*bio*/, int command, long /*number*/, void* /*data*/) {
      return command == kBioFlush ? 1L : 0L;
    });
  }

  static TlsSession& of(Libssl::Bio* bio) {
    return *static_cast<TlsSession*>(Libssl::load().bio_get_data(bio));
  }

  static int read(Libssl::Bio* bio, char* into, int size) {
    TlsSession& self = of(bio);
    const std::size_t got = self.read_records({into, static_cast<std::size_t>(size)});
    (got > 0 ? self.ssl_->bio_clear_flags : self.ssl_->bio_set_flags)(bio, kBioRetryRead);
    return got > 0 ? static_cast<int>(got) : -1;
  }

  static int write(Libssl::Bio* bio, const char* bytes, int size) noexcept {
    of(bio).records_.append(bytes, static_cast<std::size_t>(size));
    return size;
  }

  static int offer_key(Libssl::Ssl* connection, const Libssl::Digest* /*digest*/,
                       const Libssl::Byte** identity, std::size_t* size, Libssl::Session** session) {
    *identity = reinterpret_cast<const Libssl::Byte*>(kIdentity.data());
    *size = kIdentity.size();
    return find_key(connection, *identity, *size, session);
  }

  static int find_key(Libssl::Ssl* connection, const Libssl::Byte* /*identity*/, std::size_t /*size*/,
                      Libssl::Session** session) {
    const Libssl& ssl = Libssl::load();
    const std::string& secret = of(ssl.get_rbio(connection)).key_.secret;
    const auto* bytes = reinterpret_cast<const Libssl::Byte*>(secret.data());
    Libssl::Session* made = ssl.session_new();
    if (made == nullptr || ssl.session_set1_master_key(made, bytes, secret.size()) != 1 ||
        ssl.session_set_cipher(made, ssl.cipher_find(connection, kSuiteNumber.data())) != 1 ||
        ssl.session_set_protocol_version(made, kTls13) != 1) {
      ssl.session_free(made);
      return 0;
    }
    *session = made;
    return 1;
  }

  Libssl::Context* context;
  Libssl::BioMethod* bio;
};

TlsSession::TlsSession(int socket, LinkKey key, std::uint64_t records_per_key)
    : ssl_(&Libssl::load(key.library)),
      records_per_key_(records_per_key),
      socket_(socket),
      key_(std::move(key)),
      arrivals_(new char[kBatchBytes]) {
  const Libssl::Use use;
  if (!use) return;
  connection_ = ssl_->ssl_new(Callbacks::get().context);
  Libssl::Bio* bio = connection_ != nullptr ? ssl_->bio_new(Callbacks::get().bio) : nullptr;
  if (bio == nullptr) {
    ssl_->ssl_free(connection_);
    throw Error(concat("could not start TLS: ", ssl_->take_error()));
  }
  ssl_->bio_set_data(bio, this);
  ssl_->bio_set_init(bio, 1);
  ssl_->set_bio(connection_, bio, bio);
  // A listener may pass over the key and show a certificate instead. None will do.
  const auto refuse = [](int /*is_good*/, void* /*chain*/) { return 0; };
  if (key_.is_caller) ssl_->set_verify(connection_, kVerifyPeer, refuse);
  (key_.is_caller ? ssl_->set_connect_state : ssl_->set_accept_state)(connection_);
  shake_hands();
}

TlsSession::~TlsSession() {
  if (const Libssl::Use use; use) ssl_->ssl_free(connection_);
}

void TlsSession::let_go() {
  const std::scoped_lock lock(mutex_);
  socket_ = -1;
}

std::string TlsSession::trouble() const {
  const std::scoped_lock lock(mutex_);
  return trouble_;
}

Moved TlsSession::send(std::span<const iovec> parts) {
  const std::scoped_lock lock(mutex_);
  const Libssl::Use use;
  if (!use) return {};
  std::size_t taken = 0;
  if (shake_hands() && write_records()) {
    RecordCutter cutter(parts);
    for (auto record = cutter.next(); !record.empty(); record = cutter.next()) {
      if (!encrypt(record.data(), record.size())) break;
      taken += record.size();
      if (records_.size() >= kBatchBytes && (!write_records() || taken >= kTurnBytes)) break;
    }
    if (!has_unsent_) write_records();
  }
  if (taken > 0 && write_error_ == 0) return {.bytes = taken};
  const bool never_will = has_ended_ && !is_established_;
  return stopped(never_will ? EPIPE : write_error_, never_will || write_error_ != 0);
}

Moved TlsSession::receive(std::span<const iovec> parts) {
  const std::scoped_lock lock(mutex_);
  const Libssl::Use use;
  if (!use) return {};
  if (!shake_hands()) return stopped(read_error_, has_ended_);
  if (has_unsent_) write_records();
  inflow_ = Inflow::kFlowing;
  std::size_t got = 0;
  const auto fill = [&](const iovec& part) {
    for (std::size_t done = 0; done < part.iov_len;) {
      // A system call could only say that there is no more.
      if (inflow_ == Inflow::kDrained && !holds_input()) return false;
      const auto most = static_cast<int>(std::min(kRecordBytes, part.iov_len - done));
      const int size = ssl_->read(connection_, static_cast<char*>(part.iov_base) + done, most);
      if (size <= 0 && inflow_ != Inflow::kStarved) fail("a message on the link was changed or replayed");
      if (size <= 0) return false;
      done += static_cast<std::size_t>(size);
      got += static_cast<std::size_t>(size);
    }
    return true;
  };
  // What OpenSSL holds when it is starved is a part of a record, and the rest will wake poll().
  has_unread_ = std::ranges::all_of(parts, fill) && holds_input();
  return got > 0 ? Moved{.bytes = got} : stopped(read_error_, has_ended_);
}

Moved TlsSession::stopped(int socket_error, bool has_ended) const {
  if (!trouble_.empty()) return {.failed = true, .error = EBADMSG};
  return {.failed = has_ended, .error = has_ended ? socket_error : EAGAIN};
}

bool TlsSession::shake_hands() {
  if (!trouble_.empty() || is_established_) return trouble_.empty();
  inflow_ = Inflow::kFlowing;
  const bool is_done = ssl_->do_handshake(connection_) == 1;
  if (is_done && ssl_->session_reused(connection_) == 1) {
    is_established_ = true;
  } else if (is_done || inflow_ != Inflow::kStarved) {
    fail("a message that sets up the link was changed or replayed, or the hosts' OpenSSL settings disagree");
  }
  write_records();
  return is_established_;
}

bool TlsSession::encrypt(const void* bytes, std::size_t size) {
  const bool is_key_worn = ++records_made_ % records_per_key_ == 0;
  if ((!is_key_worn || ssl_->key_update(connection_, kKeyUpdateNotRequested) == 1) &&
      ssl_->write(connection_, bytes, static_cast<int>(size)) > 0)
    return true;
  fail("a message for the link could not be encrypted");
  return false;
}

bool TlsSession::write_records() {
  while (records_sent_ < records_.size() && write_error_ == 0) {
    const std::string_view rest = std::string_view(records_).substr(records_sent_);
    const ssize_t sent =
        retry([&] { return ::send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL); });
    if (sent >= 0) {
      records_sent_ += static_cast<std::size_t>(sent);
    } else if (errno == EAGAIN || errno == ENOBUFS || errno == ENOMEM) {
      has_unsent_ = true;
      return false;
    } else {
      write_error_ = errno;
    }
  }
  records_.clear();
  records_sent_ = 0;
  has_unsent_ = false;
  return write_error_ == 0;
}

// OpenSSL's own reading ahead moves its whole buffer for each record. None is done during the handshake, so
// that a send() never takes in what a reader is polling for.
std::size_t TlsSession::read_records(std::span<char> into) {
  if (!is_established_) return read_socket(into);
  if (unread_.empty()) unread_ = {arrivals_.get(), read_socket({arrivals_.get(), kBatchBytes})};
  const std::size_t size = unread_.copy(into.data(), into.size());
  unread_.remove_prefix(size);
  return size;
}

// OpenSSL is never told of the end, which it would take for a fault and then refuse to send.
std::size_t TlsSession::read_socket(std::span<char> into) {
  const auto read = [&] { return ::recv(socket_, into.data(), into.size(), MSG_DONTWAIT); };
  const ssize_t got = has_ended_ ? 0 : retry(read);
  if (got > 0) {
    inflow_ = got < std::ssize(into) ? Inflow::kDrained : Inflow::kFlowing;
    return static_cast<std::size_t>(got);
  }
  if (got < 0 && errno != EAGAIN) read_error_ = errno;
  has_ended_ = got == 0 || read_error_ != 0;
  inflow_ = Inflow::kStarved;
  return 0;
}

bool TlsSession::holds_input() const { return !unread_.empty() || ssl_->pending(connection_) > 0; }

// It is reported here, since some links have no caller who would be told.
void TlsSession::fail(std::string_view why) {
  trouble_ = concat(why, " (TLS: ", ssl_->take_error(), ")");
  report(concat("a link with ", peer_of(socket_), " was ended: ", trouble_));
  write_records();  // with the alert, from which the other end learns why
  ::shutdown(socket_, SHUT_RDWR);
  write_error_ = EBADMSG;
  write_records();
}

}  // namespace shoal::sys
