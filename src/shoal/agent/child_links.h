#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "shoal/agent/tree_messages.h"

namespace shoal::agent {

// An agent's connections to its children, and which of them leads to each host below.
class ChildLinks {
 public:
  explicit ChildLinks(Console& console) : console_(&console) {}

  void add(rpc::HostId host, sys::Socket socket);

  struct Arrivals {
    std::vector<Parcel> parcels;
    std::vector<rpc::HostId> closed;
    bool has_more = false;
  };
  // Takes a bounded share from each child. Tells them the time, once the offset to the run's clock is known.
  Arrivals read(std::optional<Duration> clock_offset);
  // The children whose links' protection has failed. They may have seen only a close, and so cannot tell.
  std::vector<rpc::LoseHost> take_damaged() { return std::exchange(damaged_, {}); }
  // Gives each child its part.
  void send(Receipts receipts);
  void ask_to_resend();
  void watch(sys::Poller& poller) const;

  [[nodiscard]] bool is_empty() const { return links_.empty(); }

 private:
  struct Link {
    sys::PacketSocket socket;
    // These stay open until the child has taken the new one, or it would think that its parent had ended.
    std::vector<sys::PacketSocket> replaced{};
    bool wants_time = false;
  };

  struct Route {
    rpc::HostId child = 0;
    std::uint32_t way = 0;
  };

  void read(rpc::HostId child, Link& link, Arrivals& arrivals);

  Console* console_;
  std::map<rpc::HostId, Link> links_;
  std::unordered_map<rpc::HostId, Route> routes_;
  std::vector<rpc::LoseHost> damaged_;
};

}  // namespace shoal::agent
