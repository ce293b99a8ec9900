// What the driver and the relay of another host say to each other.
#pragma once

#include "shoal/rpc/agent_messages.h"
#include "shoal/wire/link.h"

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

using ToRelay =
    std::variant<Fanout, Multicast, StartWorker, Proceed, EndWorker, Probe, HostAddress, Goodbye, FeedFanout>;
using FromRelay = std::variant<Replies, WorkerExited, Probed, Leaving>;

// A host daemon's connections to the driver, each past its handshake.
struct HostSockets {
  sys::Fd lifeline;  // carries nothing, so that it fails only when a kernel stops answering
  sys::Socket calls;
  sys::Socket bulk;
  sys::Socket agent;
};

}  // namespace shoal::rpc
