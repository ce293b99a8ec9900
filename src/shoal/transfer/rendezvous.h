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
  std::uint32_t target = 0;                   // a receiver's layout, in the plan
  std::shared_ptr<Connection> connection{};   // and if it is not
  std::uint32_t host = 0;
};

// Which of the receivers that share a source's flow gets it. Sources differ, to spread the work.
constexpr std::size_t first_carrier(std::size_t source, std::size_t receivers) { return source % receivers; }

// The ends of one push, as one of them sees them. Senders get ready, then receivers do, and only then does
// anything move. So a push that any end refuses leaves every target as it was.
//
// An end sees all of the other side, but of its own side only those on its host.
class Rendezvous {
 public:
  Rendezvous(std::shared_ptr<const EndMemory> own, std::vector<Peer> senders, std::vector<Peer> receivers,
             RoundId round, bool spans_hosts = false);

  [[nodiscard]] const EndMemory& own() const { return *own_; }
  [[nodiscard]] RoundId round() const { return round_; }
  [[nodiscard]] const std::vector<Peer>& senders() const { return senders_; }
  [[nodiscard]] const std::vector<Peer>& receivers() const { return receivers_; }

  [[nodiscard]] bool spans_hosts() const { return spans_hosts_; }

  // Serves the connections among `peers` until stop_io(). The Rendezvous must not be moved afterwards.
  void start_io(const std::vector<Peer>& peers, std::shared_ptr<IoHandler> handler);
  void wake_io() const;
  void stop_io() { io_.reset(); }

  void announce(Status status);
  // A sender's, once in a push. Before it is ready, they go out with that news.
  void post_samples(std::string_view samples);
  // By sender. Nothing at the deadline.
  [[nodiscard]] std::optional<std::vector<std::string>> wait_for_samples(Time deadline) const;
  // Stops the I/O too. Does nothing once this end is done.
  void give_up(std::string_view reason);

  // A peer that is known to be gone, or to have left this round behind, shows as having given up.
  [[nodiscard]] Status status_of(const Peer& peer, bool look_for_death = false) const;
  [[nodiscard]] static PeerFailure failure_of(const Peer& peer, const Status& status);

  // These return false at the deadline. The first two throw if a peer refuses.
  bool wait_until_ready(std::span<const Peer> peers, Time deadline) const;
  bool wait_until_senders_start(Time deadline) const;
  bool wait_until_ended(std::span<const Peer> peers, Time deadline) const;

  // After all are ready.
  [[nodiscard]] std::uint64_t latest_version() const;
  [[nodiscard]] bool all_borrow() const;
  // The peers that are furthest behind, for a message.
  [[nodiscard]] std::string laggards() const;

 private:
  template <class IsOver>
  bool wait_for_each(std::span<const Peer> peers, Time deadline, const IsOver& is_over) const;
  [[nodiscard]] std::string names_at(const std::vector<Peer>& peers, Stage stage) const;

  std::shared_ptr<const EndMemory> own_;
  std::vector<Peer> senders_;
  std::vector<Peer> receivers_;
  RoundId round_;
  bool spans_hosts_;
  Status status_;
  std::unique_ptr<IoLoop> io_;  // last, since its thread uses the rest
};

}  // namespace shoal::transfer
