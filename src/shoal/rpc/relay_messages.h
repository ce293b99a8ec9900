// What the driver and the relay of another host say to each other.
#pragma once

#include "shoal/rpc/agent_messages.h"
#include "shoal/wire/link.h"
#include "shoal/wire/tree_node.h"

namespace shoal::rpc {

// One call for several of a host's workers.
struct Fanout {
  struct CallRank {
    WorkerId worker = 0;
    std::uint32_t call_rank = 0;
    bool answers = true;
    Blobs pieces{};
    static auto fields(auto& self) {
      return std::tie(self.worker, self.call_rank, self.answers, self.pieces);
    }
  };

  Invoke invoke{};
  std::vector<CallRank> ranks{};
  static auto fields(auto& self) {
    return std::tie(self.invoke.call, self.invoke.parent, self.invoke, self.ranks);
  }
};

// Its inputs, if they come later.
struct FeedFanout {
  Feed feed{};
  std::vector<WorkerId> workers{};
  static auto fields(auto& self) { return std::tie(self.feed.call, self.feed, self.workers); }
};

// Either of those two as the body of parcels, which name the ranks themselves. It may lend no blob.
template <class Message>
Blob encode_shared(Message message) {
  return Blob(wire::encode(std::variant<Message>(std::move(message))).body);
}

template <class Message>
Message decode_shared(const Blob& body) {
  wire::Frame frame{.body = std::string(body.heap_bytes())};
  return std::get<Message>(wire::decode<std::variant<Message>>(frame));
}

// Any other frame for some of them.
struct Multicast {
  std::vector<WorkerId> workers{};
  wire::Frame frame{};
  wire::Urgency urgency = wire::Urgency::kNow;
  static auto fields(auto& self) { return std::tie(self.workers, self.frame, self.urgency); }
};

// Another host, and where its host daemon listens. With no address, it was lost.
struct HostAddress {
  HostId host = 0;
  std::string name{};
  std::string address{};
  std::uint16_t port = 0;
  static auto fields(auto& self) { return std::tie(self.host, self.name, self.address, self.port); }
};

struct FindHost {
  HostId host = 0;
  bool is_wanted = false;  // by the object manager, and not only for its name
  static auto fields(auto& self) { return std::tie(self.host, self.is_wanted); }
};

// The answer. Every host gets one unasked for a host that is lost.
struct FoundHost {
  HostAddress who{};
  bool is_wanted = false;
  static auto fields(auto& self) { return std::tie(self.who, self.is_wanted); }
};

// A child has connected. A TreeNode::Break says that it has gone.
struct Attached {
  HostId child = 0;
  std::uint32_t move = 0;
  static auto fields(auto& self) { return std::tie(self.child, self.move); }
};

// A relay sends it back.
struct Ping {};

// Between the Python of the driver and of a host daemon.
struct DaemonMessage {
  std::string bytes{};
  static auto fields(auto& self) { return std::tie(self.bytes); }
};

// Workers' frames, in the order in which they came.
struct Replies {
  struct Reply {
    WorkerId worker = 0;
    wire::Frame frame{};
    static auto fields(auto& self) { return std::tie(self.worker, self.frame); }
  };

  std::vector<Reply> replies{};
  static auto fields(auto& self) { return std::tie(self.replies); }
};

using ToRelay = std::variant<Fanout, Multicast, StartWorker, Proceed, EndWorker, Probe, FoundHost, Goodbye,
                             FeedFanout, DaemonMessage, Ping>;
using FromRelay = std::variant<Replies, WorkerExited, Probed, Leaving, Attached, wire::TreeNode::Break,
                               FindHost, DaemonMessage, Ping, LoseHost>;

// The connections between a host and its parent, each past its handshake.
struct HostSockets {
  sys::Fd lifeline;
  sys::Socket calls;
  sys::Socket bulk;
  sys::Socket agent;

  // The first two.
  wire::TreeNode::Neighbour take_neighbour(HostId host, std::uint32_t move) {
    return {.host = host, .move = move, .lifeline = std::move(lifeline), .socket = std::move(calls)};
  }
};

// For the Python of the driver or of a host daemon, which makes all connections.
struct HostEvent {
  enum class Kind : std::uint8_t {
    kMessage,
    kWanted,    // the object manager needs a connection to that host
    kDetached,  // that host, or this one, needs a new parent
    kAttached,
    kLost,
  };

  Kind kind = Kind::kMessage;
  HostAddress who{};
  std::string bytes{};
};

}  // namespace shoal::rpc
