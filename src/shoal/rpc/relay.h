#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "shoal/rpc/local_workers.h"
#include "shoal/rpc/relay_messages.h"
#include "shoal/wire/tcp_link.h"

namespace shoal::rpc {

// Stands in for the driver on another host. It fans each call out to the workers there, gathers their
// replies, and holds their results for as long as any process of the run needs them. Thread-safe.
class Relay final : private Reactor::Owner, private LocalWorkers::Observer {
 public:
  // `agent` is a Unix stream socket with a new agent at its other end.
  Relay(HostId host, sys::Fd agent, HostSockets sockets, const AgentOptions& options,
        std::uint64_t memory_limit);
  ~Relay() override { close(); }

  // Waits until the object manager needs a connection to another host. Nothing once this host's part is over.
  std::optional<HostAddress> next_wanted_host();
  [[nodiscard]] wire::ObjectManager& objects() const { return *objects_; }
  // Returns what went wrong, unless the driver said goodbye.
  std::string close();

 private:
  void read_links() override { workers_.read_links(); }
  bool settle() override;
  Time do_background_work(Time now) override;
  void watch(sys::Poller& poller) override;
  void on_frame(WorkerId from, wire::Frame& frame) override;
  void on_news(const FromAgent& news) override;

  void read_driver();
  void on(Fanout message);
  void on(FeedFanout message);
  void on(const Multicast& message);
  void on(StartWorker message);
  void on(const HostAddress& message);
  void on(Goodbye message);
  void send_replies();
  void want(HostId host);
  void end(std::string trouble);

  std::shared_ptr<memory::Allocator> allocator_;
  Reactor reactor_;
  std::shared_ptr<wire::ObjectManager> objects_;

  // Under the reactor's lock.
  LocalWorkers workers_;
  sys::Fd lifeline_;
  std::shared_ptr<wire::TcpLink> link_;
  wire::Frame frame_;
  Replies replies_;
  std::unordered_map<CallId, std::size_t> unanswered_;  // of the calls that several workers here have
  Time replies_due_ = kNever;
  bool is_over_ = false;

  std::mutex mutex_;  // over the rest
  std::condition_variable changed_;
  std::map<HostId, HostAddress> addresses_;
  std::deque<HostId> wanted_;
  std::optional<std::string> ending_;
};

}  // namespace shoal::rpc
