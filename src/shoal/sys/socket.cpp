#include "shoal/sys/socket.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <cstring>
#include <memory>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

constexpr std::size_t kMostFds = 16;

struct Header {
  std::uint32_t bytes;
  std::uint32_t fds;
};

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(kMostFds * sizeof(int))> space;
};

ssize_t send_some(int socket, Packet& packet) {
  iovec data{.iov_base = packet.bytes.data(), .iov_len = packet.bytes.size()};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  Control control{};
  if (!packet.fds.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(packet.fds.size() * sizeof(int));
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(packet.fds.size() * sizeof(int));
    for (std::size_t i = 0; i < packet.fds.size(); ++i) {
      const int number = packet.fds[i].get();
      std::memcpy(CMSG_DATA(rights) + (i * sizeof(int)), &number, sizeof(int));
    }
  }
  return retry([&] { return ::sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL); });
}

}  // namespace

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "make a socket");
  return {Fd(ends[0]), Fd(ends[1])};
}

std::vector<std::pair<std::string, std::string>> interfaces() {
  ifaddrs* first = nullptr;
  check(::getifaddrs(&first), "list this host's addresses");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((entry->ifa_flags & IFF_UP) == 0 || (family != AF_INET && family != AF_INET6)) continue;
    std::array<char, NI_MAXHOST> text{};
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (::getnameinfo(entry->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0)
      found.emplace_back(entry->ifa_name, text.data());
  }
  return found;
}

Listener::Listener(const std::string& folder, std::string name)
    : folder_(check(::open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), "open " + folder)),
      name_(std::move(name)),
      socket_(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "make a socket")) {
  // By way of the descriptor, since an address holds only 107 bytes of a path.
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  concat("/proc/self/fd/", folder_.get(), "/", name_).copy(address.sun_path, sizeof address.sun_path - 1);
  const std::string doing = concat("listen at ", folder, "/", name_);
  check(::bind(fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address), doing);
  check(::listen(fd(), SOMAXCONN), doing);
}

Listener::~Listener() { ::unlinkat(folder_.get(), name_.c_str(), 0); }

Fd Listener::accept() const {
  while (true) {
    const int number = ::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC);
    if (number < 0) return {};
    Fd peer(number);
    ucred who{};
    socklen_t size = sizeof who;
    const bool known = ::getsockopt(number, SOL_SOCKET, SO_PEERCRED, &who, &size) == 0;
    if (known && (who.uid == ::geteuid() || who.uid == 0)) return peer;
  }
}

void PacketSocket::send(Packet packet) {
  invariant(packet.fds.size() <= kMostFds, "a packet carries few descriptors");
  const Header header{.bytes = static_cast<std::uint32_t>(packet.bytes.size()),
                      .fds = static_cast<std::uint32_t>(packet.fds.size())};
  packet.bytes.insert(0, reinterpret_cast<const char*>(&header), sizeof header);
  unsent_bytes_ += packet.bytes.size();
  unsent_.push_back(std::move(packet));
  flush();
}

void PacketSocket::flush() {
  while (!unsent_.empty()) {
    Packet& packet = unsent_.front();
    const ssize_t sent = send_some(fd(), packet);
    if (sent < 0) {
      // The peer is gone, which receive() reports. Anything else passes as the peer reads.
      if (errno == EPIPE || errno == ECONNRESET) {
        unsent_.clear();
        unsent_bytes_ = 0;
      }
      return;
    }
    packet.fds.clear();
    unsent_bytes_ -= static_cast<std::size_t>(sent);
    packet.bytes.erase(0, static_cast<std::size_t>(sent));
    if (packet.bytes.empty()) unsent_.pop_front();
  }
}

bool PacketSocket::read_more() {
  std::array<char, 16384> chunk{};
  iovec data{.iov_base = chunk.data(), .iov_len = chunk.size()};
  Control control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;
  const ssize_t size = retry([&] { return ::recvmsg(fd(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC); });
  if (size <= 0) {
    closed_ = size == 0 || errno != EAGAIN;
    return false;
  }
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
    for (std::size_t offset = 0; offset < rights->cmsg_len - CMSG_LEN(0); offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + offset, sizeof(int));
      received_fds_.emplace_back(number);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_errno("receive descriptors");
  }
  received_.append(chunk.data(), static_cast<std::size_t>(size));
  return true;
}

std::optional<Packet> PacketSocket::receive() {
  Header header{};
  while (true) {
    if (received_.size() >= sizeof header) {
      std::memcpy(&header, received_.data(), sizeof header);
      if (received_.size() - sizeof header >= header.bytes) break;
    }
    if (!read_more()) return std::nullopt;
  }
  if (header.fds > received_fds_.size()) throw Error("a packet came without its descriptors");
  Packet packet{.bytes = received_.substr(sizeof header, header.bytes), .fds = {}};
  received_.erase(0, sizeof header + header.bytes);
  for (std::uint32_t i = 0; i < header.fds; ++i) {
    packet.fds.push_back(std::move(received_fds_.front()));
    received_fds_.pop_front();
  }
  return packet;
}

short PacketSocket::events() const { return unsent_.empty() ? POLLIN : POLLIN | POLLOUT; }

void keep_probing(const Fd& socket, Duration patience) {
  const auto set = [&socket](int level, int name, int value) {
    check(::setsockopt(socket.get(), level, name, &value, sizeof value), "set up a connection");
  };
  const auto interval = static_cast<int>(std::clamp<long>(whole_seconds(patience / limits::kProbesPerSilence),
                                                          1, limits::kSlowestProbe.count()));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set(IPPROTO_TCP, TCP_KEEPCNT, SCHAR_MAX);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
}

Duration silence_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  check(::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size), "look at a connection");
  // Probes of a full buffer grow rare, so silence alone proves nothing.
  if (std::max(info.tcpi_probes, info.tcpi_retransmits) < limits::kIgnoredProbes) return {};
  return std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

}  // namespace shoal::sys
