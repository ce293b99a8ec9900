#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "shoal/base/noncopyable.h"
#include "shoal/rpc/local_workers.h"
#include "shoal/rpc/relay_messages.h"
#include "shoal/wire/tcp_link.h"

namespace shoal::rpc {

// The driver's links to the relays of the other hosts. All of it runs under the reactor's lock.
class RemoteHosts : NonCopyable {
 public:
  class Observer : public LocalWorkers::Observer {
   public:
    virtual void on_news_of(HostId host, const FromAgent& news) = 0;
    // After its last frame.
    virtual void on_lost(HostId host) = 0;
  };

  RemoteHosts(Observer& observer, std::string own_name, std::shared_ptr<memory::Allocator> allocator);
  ~RemoteHosts() { close(); }

  // Leaves `sockets.agent` alone.
  HostId add(HostAddress who, Duration patience, HostSockets& sockets);
  // These wait for flush(), so that a call is one frame for each host.
  void send(HostId host, WorkerId to, FromSequencer message, wire::Urgency urgency);
  void tell(HostId host, const ToRelay& message);
  void flush();

  void read();
  void close();

  [[nodiscard]] const std::string& name_of(HostId host) const { return hosts_.at(host - 1).who.name; }
  // Why it was lost. Empty while it is there.
  [[nodiscard]] const std::string& loss_of(HostId host) const { return hosts_.at(host - 1).loss; }
  void watch(sys::Poller& poller) const { poller.watch(epoll_.get()); }

 private:
  struct Host {
    HostAddress who;
    Duration patience;
    sys::Fd lifeline;
    std::shared_ptr<wire::TcpLink> link;
    std::optional<ToRelay> open{};  // the last message, which may yet get more workers
    bool has_unflushed = false;
    std::string loss{};
  };

  Host* prepare(HostId id);
  static void seal(Host& host);
  void subscribe(int fd, std::uint32_t events, HostId host, bool is_lifeline);
  void read(Host& host);
  void lose(Host& host, std::string why);

  Observer* observer_;
  HostAddress own_;
  sys::Fd epoll_;
  std::shared_ptr<wire::ObjectManager> objects_;
  std::deque<Host> hosts_;
  std::vector<Host*> unflushed_;
  wire::Frame frame_;
};

}  // namespace shoal::rpc
