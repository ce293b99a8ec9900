#include "shoal/sys/socket.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

struct Header {
  std::uint32_t bytes;
  std::uint32_t fds;
};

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
  invariant(packet.fds.size() <= Stream::kMostFds, "a packet carries few descriptors");
  const Header header{.bytes = static_cast<std::uint32_t>(packet.bytes.size()),
                      .fds = static_cast<std::uint32_t>(packet.fds.size())};
  packet.bytes.insert(0, reinterpret_cast<const char*>(&header), sizeof header);
  unsent_bytes_ += packet.bytes.size();
  unsent_.push_back(std::move(packet));
  flush();
}

void PacketSocket::flush() {
  if (unsent_.empty()) stream_.flush();
  while (!unsent_.empty()) {
    const Packet& packet = unsent_.front();
    std::array parts{part(packet.bytes.data(), packet.bytes.size())};
    const Stream::Result sent = stream_.send(parts, sent_of_first_, packet.fds);
    // The peer is gone, which receive() reports. Anything else passes as the peer reads.
    if (sent.error == EPIPE || sent.error == ECONNRESET || sent.error == EBADMSG) {
      unsent_.clear();
      unsent_bytes_ = sent_of_first_ = 0;
    }
    if (sent.bytes == 0) return;
    unsent_bytes_ -= sent.bytes;
    sent_of_first_ = (sent_of_first_ + sent.bytes) % packet.bytes.size();
    if (sent_of_first_ == 0) unsent_.pop_front();
  }
}

std::optional<Packet> PacketSocket::receive() {
  Header header{};
  while (true) {
    if (received_.size() >= sizeof header) {
      std::memcpy(&header, received_.data(), sizeof header);
      if (received_.size() - sizeof header >= header.bytes) break;
    }
    const bool could_send = stream_.can_send();
    const Stream::Result read = stream_.receive(received_, &received_fds_);
    if (!could_send && stream_.can_send()) flush();  // no event would say that these may now go
    if (read.failed) trouble_ = stream_.trouble();
    closed_ = closed_ || read.failed;
    if (read.bytes == 0) return std::nullopt;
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

std::optional<Packet> PacketSocket::receive(Time deadline) {
  for (Poller poller;; poller.wait(deadline)) {
    flush();
    if (auto packet = receive(); packet || closed_ || Clock::now() >= deadline) return packet;
    watch(poller);
  }
}

}  // namespace shoal::sys
