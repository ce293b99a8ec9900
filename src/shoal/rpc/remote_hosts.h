#pragma once

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "shoal/base/blocking_queue.h"
#include "shoal/base/noncopyable.h"
#include "shoal/rpc/call_table.h"
#include "shoal/rpc/host_tree.h"
#include "shoal/rpc/local_workers.h"
#include "shoal/rpc/relay_messages.h"
#include "shoal/wire/tree_link.h"

namespace shoal::rpc {

// The driver's links to the relays of the other hosts, and the tree that carries them. All of it runs under
// the reactor's lock, but for the three functions that say otherwise.
class RemoteHosts : NonCopyable {
 public:
  class Observer : public LocalWorkers::Observer {
   public:
    // See Sequencer::on_results.
    virtual void on_results(const RankRow& row, std::span<const Blob> values) = 0;
    virtual void on_news_of(HostId host, const FromAgent& news) = 0;
    // After its last frame.
    virtual void on_lost(HostId host) = 0;
  };

  // A call on its way to one host after another.
  class Invocation {
   public:
    Invocation(Invoke invoke, bool has_pieces);

   private:
    friend class RemoteHosts;

    Invoke invoke_;
    Blob shared_;  // its bytes, if they are the same for every host
  };

  // Where a host is to connect.
  struct Place {
    HostAddress parent;
    std::uint32_t move;
    std::size_t depth;
  };

  RemoteHosts(Observer& observer, std::string own_name, std::shared_ptr<memory::Allocator> allocator);
  ~RemoteHosts() { close(); }

  // `patience` is how long a lifeline may be silent.
  void add(HostAddress who, Duration patience);
  // At first, and again if its parent fails. See HostTree::place. Nothing if it was lost.
  std::optional<Place> place(HostId host, std::size_t fanout, std::size_t of_root);
  // Leaves `sockets.agent` alone.
  void add_child(HostId host, std::uint32_t move, HostSockets& sockets);
  void lose(HostId host, std::string why);
  // For one that has ended, or fallen silent, while it had no parent to notice. Does nothing once it has one.
  void lose_orphan(HostId host, bool is_silent);

  // These wait for flush(), so that a call is one packet for each child. The ranks are the call's from
  // `first` on, and `pieces` has those of all its ranks, or none.
  void invoke(HostId host, const Invocation& call, std::span<const ActiveCall::Rank> ranks, std::size_t first,
              std::vector<Blobs>& pieces);
  void send(HostId host, WorkerId to, FromSequencer message, wire::Urgency urgency);
  void tell(HostId host, const ToRelay& message);
  void flush();

  void read();
  void close();

  [[nodiscard]] const std::string& name_of(HostId host) const { return hosts_.at(host).who.name; }
  // Why it was lost. Empty while it is there.
  [[nodiscard]] const std::string& loss_of(HostId host) const { return hosts_.at(host).loss; }
  // Whether it is connected to the parent that it was last given.
  [[nodiscard]] bool is_attached(HostId host) const { return hosts_.at(host).is_attached; }
  [[nodiscard]] const HostTree& tree() const { return tree_; }
  void watch(sys::Poller& poller) const { poller.watch(node_.fd()); }

  // These need no lock. The last is for after close().
  std::optional<HostEvent> next_event() { return events_.pop(); }
  [[nodiscard]] wire::ObjectManager& objects() const { return *objects_; }
  std::vector<HostId> wait_for_children(Time deadline) { return node_.wait_for_children(deadline); }

 private:
  struct Host {
    HostAddress who;
    Duration patience;
    std::shared_ptr<wire::TreeLink> link;  // null once it is lost
    std::optional<ToRelay> open{};         // the last message, which may yet get more workers
    std::uint32_t move = 0;
    bool is_attached = false;
    bool has_unflushed = false;
    std::string loss{};
  };

  // The last one, which the next worker may get too.
  struct OpenFeed {
    Feed message;
    Blob shared;  // its bytes, if they are the same for every host
  };

  Host* living(HostId id);
  Host* prepare(HostId id);
  void send_feed(Host& host, WorkerId to, Feed message);
  static void seal(Host& host);
  static void hand_to_node(Host& host);
  void read_results(const wire::Parcel& parcel, const Blob& body);
  void read(Host& host, const Blob& body);
  void on(Host& host, Replies message);
  void on(Host& host, const Attached& message);
  void on(Host& host, const wire::TreeNode::Break& message);
  void on(Host& host, const FindHost& message);
  void on(Host& host, DaemonMessage message);
  void on(Host& host, Ping message);
  void note_attached(HostId id, std::uint32_t move);
  void note_break(const wire::TreeNode::Break& end);
  void note_detached(HostId id);

  Observer* observer_;
  HostAddress own_;
  HostTree tree_;
  wire::TreeNode node_{kDriversHost};
  BlockingQueue<HostEvent> events_;
  std::shared_ptr<wire::ObjectManager> objects_;
  std::unordered_map<HostId, Host> hosts_;
  std::vector<Host*> unflushed_;
  std::optional<OpenFeed> feed_;
  bool has_unflushed_calls_ = false;
  wire::Frame frame_;
  Blobs values_;
};

}  // namespace shoal::rpc
