#include "shoal/sys/stream.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <string_view>
#include <system_error>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"

namespace shoal::sys {
namespace {

// A round trip beyond a data centre, where BBR copes with loss better than the others.
constexpr std::chrono::milliseconds kLongPath{10};

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(Stream::kMostFds * sizeof(int))> space{};
};

msghdr rest_of(std::span<iovec> parts, std::size_t done) {
  for (; done >= parts.front().iov_len; parts = parts.subspan(1)) {
    invariant(parts.size() > 1, "some bytes are left to move");
    done -= parts.front().iov_len;
  }
  parts.front() = part(static_cast<char*>(parts.front().iov_base) + done, parts.front().iov_len - done);
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = std::min<std::size_t>(parts.size(), IOV_MAX);
  return message;
}

tcp_info info_of(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  check(::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size), "look at a connection");
  return info;
}

template <class Call>
Stream::Result result_of(const Call& call) {
  const ssize_t size = retry(call);
  if (size >= 0) return {.bytes = static_cast<std::size_t>(size), .failed = size == 0};
  return {.failed = errno != EAGAIN, .error = errno};
}

}  // namespace

Stream::Stream(Socket socket) : socket_(std::move(socket.fd)) {
  if (!socket.key.secret.empty()) tls_ = std::make_unique<TlsSession>(fd(), std::move(socket.key));
}

Stream::Result Stream::send(std::span<iovec> parts, std::size_t done, std::span<const Fd> fds) const {
  msghdr message = rest_of(parts, done);
  invariant(!tls_ || fds.empty(), "descriptors stay on their host");
  if (tls_) return tls_->send({message.msg_iov, message.msg_iovlen});
  Control control;
  if (done == 0 && !fds.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(fds.size() * sizeof(int));
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(fds.size() * sizeof(int));
    for (std::size_t i = 0; i < fds.size(); ++i) {
      const int number = fds[i].get();
      std::memcpy(CMSG_DATA(rights) + (i * sizeof(int)), &number, sizeof(int));
    }
  }
  return result_of([&] { return ::sendmsg(fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL); });
}

Stream::Result Stream::receive(std::span<iovec> parts, std::size_t done, std::deque<Fd>* fds) const {
  msghdr message = rest_of(parts, done);
  if (tls_) return tls_->receive({message.msg_iov, message.msg_iovlen});
  Control control;
  message.msg_control = &control;
  message.msg_controllen = fds != nullptr ? sizeof control : 0;
  const Result result = result_of([&] { return ::recvmsg(fd(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC); });
  if (fds == nullptr || result.bytes == 0) return result;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
    for (std::size_t offset = 0; offset < rights->cmsg_len - CMSG_LEN(0); offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + offset, sizeof(int));
      fds->emplace_back(number);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_errno("receive descriptors");
  }
  return result;
}

Stream::Result Stream::receive(std::string& buffer, std::deque<Fd>* fds) const {
  std::array<char, 16 * limits::kKiB> chunk;
  std::array parts{iovec{chunk.data(), chunk.size()}};
  const Result result = receive(parts, 0, fds);
  buffer.append(chunk.data(), result.bytes);
  return result;
}

void Stream::watch(Poller& poller, bool has_more_to_send) const {
  poller.watch_stream(fd(), tls_ ? tls_->wants_room(has_more_to_send) : has_more_to_send);
  if (tls_ && tls_->has_unread()) poller.mark_readable(fd());
}

void Stream::flush() const {
  if (has_unsent()) tls_->send({});
}

std::string Stream::explain(int error) const {
  const std::string why = trouble();
  return why.empty() ? std::generic_category().message(error) : why;
}

void Stream::keep_alive(Duration patience) const {
  const auto set = [this](int level, int name, int value) {
    check(::setsockopt(fd(), level, name, &value, sizeof value), "set up a connection");
  };
  const auto interval = static_cast<int>(std::clamp<long>(whole_seconds(patience / limits::kProbesPerSilence),
                                                          1, limits::kSlowestProbe.count()));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set(IPPROTO_TCP, TCP_KEEPCNT, SCHAR_MAX);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
}

void Stream::suit_bursts() const {
  std::array<char, 16> name{};
  socklen_t size = name.size() - 1;
  if (::getsockopt(fd(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size) != 0) return;
  if (!std::string_view(name.data()).starts_with("bbr")) return;
  if (std::chrono::microseconds(info_of(fd()).tcpi_min_rtt) > kLongPath) return;
  const auto choose = [this](std::string_view other) {
    return ::setsockopt(fd(), IPPROTO_TCP, TCP_CONGESTION, other.data(),
                        static_cast<socklen_t>(other.size())) == 0;
  };
  if (!choose("cubic")) choose("reno");  // which every user may choose
}

Duration Stream::silence() const {
  const tcp_info info = info_of(fd());
  // Probes of a full buffer grow rare, so silence alone proves nothing.
  if (std::max(info.tcpi_probes, info.tcpi_retransmits) < limits::kIgnoredProbes) return {};
  return std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

}  // namespace shoal::sys
