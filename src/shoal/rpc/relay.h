#pragma once

#include <optional>

#include "shoal/base/blocking_queue.h"
#include "shoal/rpc/local_workers.h"
#include "shoal/rpc/relay_messages.h"
#include "shoal/rpc/results.h"
#include "shoal/wire/tree_link.h"

namespace shoal::rpc {

// Stands in for the driver on another host. It fans each call out to the workers there, gathers their
// replies, and holds their results for as long as any process of the run needs them. Its node does the first
// two for the hosts below. Thread-safe.
class Relay final : private Reactor::Owner, private LocalWorkers::Observer {
 public:
  // `agent` is a Unix stream socket with a new agent at its other end. `patience` is how long a lifeline may
  // be silent. A host asks for another parent after half of that, so also if its parent's process is only
  // frozen.
  Relay(HostId host, sys::Fd agent, const AgentOptions& options, std::uint64_t memory_limit,
        Duration patience);
  ~Relay() override { close(); }

  // At first, and after each event that says it is detached.
  void set_parent(HostId parent, HostSockets sockets);
  // Whether it has lost its parent to silence, which has then lasted all its patience.
  bool is_cut_off() {
    return reactor_.locked([this] { return is_cut_off_; });
  }
  void add_child(HostId host, std::uint32_t move, HostSockets sockets);
  // A bulk connection.
  void add_peer(HostId host, sys::Socket socket, Duration patience);
  [[nodiscard]] wire::ObjectManager& objects() const { return *objects_; }
  void tell_driver(std::string bytes);
  // As when the agent has had SIGTERM, but the workers are left to go with the host.
  void say_leaving();

  // Nothing once this host's part is over.
  std::optional<HostEvent> next_event() { return events_.pop(); }
  // Returns what went wrong, if anything has.
  std::string close();
  [[nodiscard]] wire::TreeNode& node() { return node_; }

 private:
  void read_links() override { workers_.read_links(); }
  bool settle() override;
  Time do_background_work(Time now) override;
  void watch(sys::Poller& poller) override;
  void on_frame(WorkerId from, wire::Frame& frame) override;
  void on_news(const FromAgent& news) override;

  void read_tree();
  void read(const wire::Parcel& parcel, const Blob& body);
  void deliver_feed();
  void lose_parent(const wire::TreeNode::Break& loss);
  void ask_to_move();
  void on(Fanout message);
  void on(FeedFanout message);
  void on(const Multicast& message);
  void on(StartWorker message);
  void on(const FoundHost& message);
  void on(DaemonMessage message);
  void on(Ping message) { tell(message); }
  void on(Goodbye message);
  void send_frames();
  void send_replies();
  void tell(const FromRelay& message);
  void end(std::string trouble);

  HostId host_;
  Duration between_beats_;
  std::shared_ptr<memory::Allocator> allocator_;
  Reactor reactor_;
  BlockingQueue<HostEvent> events_;
  wire::TreeNode node_;
  std::shared_ptr<wire::ObjectManager> objects_;
  std::shared_ptr<wire::TreeLink> link_;

  // Under the reactor's lock.
  LocalWorkers workers_;
  wire::Frame frame_;
  std::optional<FeedFanout> feed_;  // which the next parcel may be for too
  // At most one of these two holds anything, so that results keep their place among other frames.
  ResultPacker results_;
  Replies frames_;
  wire::ReplyCount unanswered_;
  Time replies_due_ = kNever;
  Time next_beat_{};
  std::optional<HostId> parent_;  // none while it asks for one
  std::uint32_t parents_ = 0;     // so far
  bool is_cut_off_ = false;
  std::optional<std::string> ending_;
};

}  // namespace shoal::rpc
