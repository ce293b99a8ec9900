#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shoal/wire/bulk_connection.h"

namespace shoal::wire {

// An object manager's connections. Those to its neighbours in the tree stay. The others are made on demand,
// a limited number at a time: requests for further hosts wait while the least used are closed. One thread.
class BulkPeers {
 public:
  using Connect = std::function<void(std::uint32_t host)>;

  struct Broken {
    std::uint32_t host = 0;
    bool was_neighbour = false;
    bool is_damaged = false;
    std::string why;
    std::vector<PartRequest> unanswered;
  };

  BulkPeers(Connect connect, std::size_t most_on_demand)
      : connect_(std::move(connect)), most_on_demand_(most_on_demand) {}

  void ask(std::uint32_t host, PartRequest request);
  void add(std::uint32_t host, std::shared_ptr<BulkConnection> connection, bool is_neighbour);
  [[nodiscard]] bool is_neighbour(std::uint32_t host) const;

  // These return the requests that are left without a connection.
  std::vector<PartRequest> drop_neighbour(std::uint32_t host);
  std::vector<PartRequest> drop(std::uint32_t host);
  std::vector<PartRequest> drop_all();

  // Before a wait. Returns its deadline.
  Time prepare(sys::Poller& poller);
  // After it.
  std::vector<Broken> move(const sys::Poller& poller);

 private:
  struct Peer {
    std::shared_ptr<BulkConnection> connection;
    bool is_neighbour = false;
  };
  using Peers = std::multimap<std::uint32_t, Peer>;

  struct Waiting {
    std::vector<PartRequest> requests;
    bool is_connecting = false;
  };

  [[nodiscard]] Peers::const_iterator best_for(std::uint32_t host) const;
  std::vector<PartRequest> remove(Peers::const_iterator peer);
  std::vector<PartRequest> stop_waiting(std::uint32_t host);
  // `most` is how many connections on demand there may be.
  void connect_waiting(std::size_t most);
  void make_room(std::size_t most, Time now);

  Connect connect_;
  std::size_t most_on_demand_;
  Peers peers_;
  std::map<std::uint32_t, Waiting> waiting_;
  std::deque<std::uint32_t> line_;  // of waiting hosts; some may have stopped waiting
  std::size_t on_demand_ = 0;
  std::size_t connecting_ = 0;
  Time next_silence_check_;
};

}  // namespace shoal::wire
