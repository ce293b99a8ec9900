#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/transfer/io_loop.h"

namespace shoal::transfer {

// Another end gave up or died. Its own error says more.
class PeerFailure : public Error {
 public:
  PeerFailure(const std::string& text, bool refused) : Error(text), refused_(refused) {}
  // Whether that was before any end could write.
  [[nodiscard]] bool refused() const { return refused_; }

 private:
  bool refused_;
};

struct Peer {
  std::string label;
  std::shared_ptr<const EndMemory> memory{};  // if it is on this host
  std::shared_ptr<Connection> connection{};   // and if it is not
  std::uint32_t target = 0;                   // a receiver's layout, in the plan
  std::uint32_t host = 0;

  // Of the lane between this end and one of the other side:
  bool is_external = false;   // the caller moves it, with a transport of its own
  bool is_forwarded = false;  // the receiver's host gets it from the host upstream
  bool is_passed_on = false;  // and forwards it downstream
};

// An end sees all of the other side, but of its own side only those on its host, itself included.
//
// Hosts that want the same lane form a chain, in which the first receiver on each forwards it to the next.
// The sender keeps each segment until all have it, so it can take over from any that fails.
struct Peers {
  std::vector<Peer> senders;
  std::vector<Peer> receivers;
  std::shared_ptr<Connection> upstream{};
  std::shared_ptr<Connection> downstream{};
  bool spans_hosts = false;
  std::size_t longest_chain = 1;  // in hosts, and the same for every end
};

// A sender's samples are an equal share for each target, and then the rest, which is for all of them.
struct SampleLayout {
  // The target's share, and the rest.
  [[nodiscard]] std::string for_target(std::string_view samples, std::uint32_t target) const;

  std::size_t targets = 0;
  std::size_t bytes_each = 0;
};

// The ends of a channel, as one of them sees them. In each push, senders get ready, then receivers do, and
// only then does anything move. So a push that any end refuses leaves every target as it was.
class Rendezvous : NonCopyable {
 public:
  Rendezvous(std::shared_ptr<const EndMemory> own, Peers peers);

  [[nodiscard]] const EndMemory& own() const { return *own_; }
  [[nodiscard]] RoundId round() const { return round_; }
  [[nodiscard]] const Peers& peers() const { return peers_; }
  [[nodiscard]] const std::vector<Peer>& senders() const { return peers_.senders; }
  [[nodiscard]] const std::vector<Peer>& receivers() const { return peers_.receivers; }
  // Which of the receivers that share a source's flow gets it. Outside a chain, sources spread the work.
  [[nodiscard]] std::size_t first_carrier(std::size_t source, std::size_t receivers) const {
    return peers_.longest_chain > 1 ? 0 : source % receivers;
  }

  // To each end of the other side, and then upstream and downstream. Null where there is none.
  [[nodiscard]] const Connections& connections() const { return connections_; }
  // Null if there is no connection.
  [[nodiscard]] IoLoop* io() const { return io_.get(); }

  // For the bell. It does not spin where the I/O thread, which has the news, may need this core.
  void wait(std::uint32_t rung, Time deadline) const {
    own_->wait(rung, deadline, io_ ? Duration{} : limits::kSpin);
  }

  void begin(RoundId round);
  // The handler takes over the connections at the same moment.
  void announce(Status status, std::shared_ptr<IoHandler> handler = nullptr);
  // A sender's, once in a push. Before it is ready, they go out with that news.
  void post_samples(std::string_view samples, SampleLayout layout);
  // What each sender has for that target. Nothing at the deadline.
  [[nodiscard]] std::optional<std::vector<std::string>> wait_for_samples(SampleLayout layout,
                                                                         std::uint32_t target,
                                                                         Time deadline) const;
  // Does nothing once this end is done.
  void give_up(std::string_view reason);

  // A peer that is known to be gone, or to have left this round behind, shows as having given up.
  [[nodiscard]] Status status_of(const Peer& peer, bool look_for_death = false) const;
  [[nodiscard]] Status status_of(const Connection& connection) const;
  [[nodiscard]] static PeerFailure failure_of(const Peer& peer, const Status& status);

  // These return false at the deadline. The first two throw if a peer refuses.
  bool wait_until_ready(std::span<const Peer> peers, Time deadline) const;
  bool wait_until_senders_start(Time deadline) const;
  bool wait_until_ended(std::span<const Peer> peers, Time deadline) const;  // once they have been ready
  // Until the host upstream has shown that its end of the connection is open, or it is known not to be.
  bool wait_for_upstream(Time deadline) const;

  // After all are ready.
  [[nodiscard]] std::uint64_t named_version() const { return status_of(senders().front()).named; }
  // Throws a PeerFailure if an end that the caller's own transport reaches has given up or died.
  void check_external_peers() const;
  [[nodiscard]] std::uint64_t latest_version() const;
  // The peers that are furthest behind, for a message.
  [[nodiscard]] std::string laggards() const;

 private:
  template <class IsOver>
  bool wait_for_each(std::span<const Peer> peers, Time deadline, const IsOver& is_over) const;
  [[nodiscard]] Status in_this_round(const Status& status) const;
  [[nodiscard]] std::string names_at(const std::vector<Peer>& peers, Stage stage) const;

  std::shared_ptr<const EndMemory> own_;
  Peers peers_;
  bool sends_;
  Connections connections_;
  RoundId round_;
  Status status_;
  IoLoop::SamplesFor samples_;  // of this round
  std::unique_ptr<IoLoop> io_;  // last, since its thread uses the rest
};

}  // namespace shoal::transfer
