#include "shoal/wire/bulk_peers.h"

#include <algorithm>
#include <iterator>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"

namespace shoal::wire {
namespace {

void append(std::vector<PartRequest>& requests, std::vector<PartRequest> more) {
  std::ranges::move(more, std::back_inserter(requests));
}

// Its other end may be frozen, and never agree to close.
bool is_stuck(const BulkConnection& connection, Time now) {
  return connection.is_closing() && now - connection.last_used() > limits::kHousekeeping;
}

}  // namespace

// Two hosts that dial each other at once have two connections, and each may use either.
BulkPeers::Peers::const_iterator BulkPeers::best_for(std::uint32_t host) const {
  auto best = peers_.end();
  for (auto [peer, end] = peers_.equal_range(host); peer != end; ++peer) {
    if (peer->second.connection->is_closing()) continue;
    if (best == peers_.end() || peer->second.is_neighbour) best = peer;
  }
  return best;
}

bool BulkPeers::is_neighbour(std::uint32_t host) const {
  const auto best = best_for(host);
  return best != peers_.end() && best->second.is_neighbour;
}

void BulkPeers::ask(std::uint32_t host, PartRequest request) {
  if (const auto best = best_for(host); best != peers_.end()) {
    best->second.connection->ask(std::move(request));
    return;
  }
  const auto [waiting, is_new] = waiting_.try_emplace(host);
  waiting->second.requests.push_back(std::move(request));
  if (is_new) line_.push_back(host);
}

void BulkPeers::add(std::uint32_t host, std::shared_ptr<BulkConnection> connection, bool is_neighbour) {
  // Before anything is read, so even a connection that the other end closes at once has been of use.
  for (PartRequest& request : stop_waiting(host)) connection->ask(std::move(request));
  peers_.emplace(host, Peer{.connection = std::move(connection), .is_neighbour = is_neighbour});
  if (!is_neighbour) ++on_demand_;
}

std::vector<PartRequest> BulkPeers::stop_waiting(std::uint32_t host) {
  const auto waiting = waiting_.extract(host);
  if (!waiting) return {};
  if (waiting.mapped().is_connecting) --connecting_;
  return std::move(waiting.mapped().requests);
}

std::vector<PartRequest> BulkPeers::remove(Peers::const_iterator peer) {
  if (!peer->second.is_neighbour) --on_demand_;
  return peers_.extract(peer).mapped().connection->take_unanswered();
}

std::vector<PartRequest> BulkPeers::drop_neighbour(std::uint32_t host) {
  return is_neighbour(host) ? remove(best_for(host)) : std::vector<PartRequest>();
}

std::vector<PartRequest> BulkPeers::drop(std::uint32_t host) {
  std::vector<PartRequest> requests = stop_waiting(host);
  while (peers_.contains(host)) append(requests, remove(peers_.find(host)));
  return requests;
}

std::vector<PartRequest> BulkPeers::drop_all() {
  std::vector<PartRequest> requests;
  while (!waiting_.empty()) append(requests, stop_waiting(waiting_.begin()->first));
  while (!peers_.empty()) append(requests, remove(peers_.begin()));
  return requests;
}

void BulkPeers::connect_waiting(std::size_t most) {
  for (; !line_.empty() && on_demand_ + connecting_ < most; line_.pop_front()) {
    const auto waiting = waiting_.find(line_.front());
    if (waiting == waiting_.end() || std::exchange(waiting->second.is_connecting, true)) continue;
    ++connecting_;
    connect_(waiting->first);
  }
}

void BulkPeers::make_room(std::size_t most, Time now) {
  if (on_demand_ + waiting_.size() <= most) return;
  std::vector<BulkConnection*> open;
  std::size_t closing = 0;
  std::size_t nearly_closed = 0;
  for (const auto& [host, peer] : peers_) {
    if (peer.is_neighbour || is_stuck(*peer.connection, now)) continue;
    if (!peer.connection->is_closing()) {
      open.push_back(peer.connection.get());
    } else {
      ++closing;
      if (peer.connection->is_idle()) ++nearly_closed;
    }
  }
  std::ranges::sort(open, {}, [](const auto* one) { return std::pair(!one->is_idle(), one->last_used()); });
  for (BulkConnection* connection : open) {
    if (on_demand_ + waiting_.size() <= most + nearly_closed) break;
    // A busy one only if no other is closing, so that no host waits for ever.
    if (!connection->is_idle() && closing > 0) break;
    connection->begin_closing();
    ++closing;
    ++nearly_closed;
  }
}

Time BulkPeers::prepare(sys::Poller& poller) {
  const Time now = Clock::now();
  const auto stuck = std::ranges::count_if(
      peers_, [now](const auto& peer) { return is_stuck(*peer.second.connection, now); });
  const std::size_t most = most_on_demand_ + static_cast<std::size_t>(stuck);
  connect_waiting(most);
  make_room(most, now);
  Time deadline = kNever;
  for (const auto& [host, peer] : peers_) {
    peer.connection->watch(poller);
    if (peer.connection->is_owed() || peer.connection->is_closing()) deadline = next_silence_check_;
  }
  return deadline;
}

std::vector<BulkPeers::Broken> BulkPeers::move(const sys::Poller& poller) {
  const Time now = Clock::now();
  const bool checks_silence = now >= next_silence_check_;
  if (checks_silence) next_silence_check_ = now + limits::kHousekeeping;
  std::vector<Broken> broken;
  for (auto next = peers_.begin(); next != peers_.end();) {
    const auto peer = next++;
    BulkConnection& connection = *peer->second.connection;
    try {
      if (poller.was_ready(connection.fd())) {
        connection.move();
      } else if (checks_silence) {
        connection.check_for_silence();
      }
      if (connection.has_closed()) remove(peer);
    } catch (const Error& error) {
      broken.push_back({.host = peer->first,
                        .was_neighbour = peer->second.is_neighbour,
                        .is_damaged = connection.is_damaged(),
                        .why = error.what(),
                        .unanswered = remove(peer)});
    }
  }
  return broken;
}

}  // namespace shoal::wire
