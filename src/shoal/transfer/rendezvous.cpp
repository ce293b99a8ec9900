#include "shoal/transfer/rendezvous.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::transfer {

std::string SampleLayout::for_target(std::string_view samples, std::uint32_t target) const {
  if (samples.size() < targets * bytes_each) throw Error("a sender's samples are damaged");
  return std::string(samples.substr(target * bytes_each, bytes_each))
      .append(samples.substr(targets * bytes_each));
}

Rendezvous::Rendezvous(std::shared_ptr<const EndMemory> own, Peers peers)
    : own_(std::move(own)),
      peers_(std::move(peers)),
      sends_(std::ranges::count(senders(), own_, &Peer::memory) > 0),
      connections_(transformed(sends_ ? receivers() : senders(), &Peer::connection)) {
  connections_.insert(connections_.end(), {peers_.upstream, peers_.downstream});
  if (std::ranges::any_of(connections_, [](const auto& connection) { return connection != nullptr; }))
    io_ = std::make_unique<IoLoop>(own_, connections_);
}

void Rendezvous::begin(RoundId round) {
  round_ = round;
  status_ = {.round = round};
  samples_ = nullptr;
  if (io_) io_->begin_round(round);
  if (peers_.downstream) io_->tell(status_, nullptr, nullptr);  // see wait_for_upstream()
}

void Rendezvous::announce(Status status, std::shared_ptr<IoHandler> handler) {
  status.round = round_;
  status.has_samples = status_.has_samples;
  status.sample_bytes = status_.sample_bytes;
  // First, since another receiver may write in this one's stead as soon as it hears.
  if (io_ && status.has_ended()) io_->end_round();
  own_->status(round_).store(status_ = status);
  for (const auto* side : {&senders(), &receivers()}) {
    for (const Peer& peer : *side) {
      if (peer.memory) peer.memory->ring();
    }
  }
  if (io_) io_->tell(status, samples_, std::move(handler));
}

void Rendezvous::post_samples(std::string_view samples, SampleLayout layout) {
  own_->write_samples(samples);
  if (io_) {
    samples_ = [this, layout, all = std::string(samples)](std::size_t peer) {
      return layout.for_target(all, receivers().at(peer).target);
    };
  }
  status_.has_samples = true;
  status_.sample_bytes = static_cast<std::uint32_t>(samples.size());
  if (status_.stage == Stage::kReady) announce(status_);
}

std::optional<std::vector<std::string>> Rendezvous::wait_for_samples(SampleLayout layout,
                                                                     std::uint32_t target,
                                                                     Time deadline) const {
  const auto has_them = [](const Peer& peer, const Status& status) {
    if (status.has_ended()) throw failure_of(peer, status);
    return status.has_samples;
  };
  if (!wait_for_each(senders(), deadline, has_them)) return std::nullopt;
  std::vector<std::string> samples;
  for (const Peer& peer : senders()) {
    const Status status = status_of(peer);
    has_them(peer, status);
    samples.push_back(peer.connection ? peer.connection->samples(round_)
                                      : layout.for_target(peer.memory->samples(status.sample_bytes), target));
    has_them(peer, status_of(peer));  // one that has given up may already be writing its next
  }
  return samples;
}

void Rendezvous::give_up(std::string_view reason) {
  if (!status_.has_ended()) announce(status_.given_up(reason));
}

Status Rendezvous::in_this_round(const Status& status) const {
  if (status.round.series == round_.series && status.round.number > round_.number)
    return Status{}.given_up("it has gone on to a later push");
  return status.round == round_ ? status : Status{};
}

Status Rendezvous::status_of(const Connection& connection) const {
  return in_this_round(connection.status(round_));
}

Status Rendezvous::status_of(const Peer& peer, bool look_for_death) const {
  if (peer.connection) return status_of(*peer.connection);
  // In this order, so that what a peer said last before it went still counts.
  const bool is_gone = look_for_death && peer.memory->is_abandoned();
  const Status status = in_this_round(peer.memory->status(round_).load());
  return is_gone && !status.has_ended() ? status.given_up("its process ended, or closed its end") : status;
}

PeerFailure Rendezvous::failure_of(const Peer& peer, const Status& status) {
  const std::string_view reason(status.reason.data(), ::strnlen(status.reason.data(), status.reason.size()));
  const bool refused = status.stage == Stage::kRefused;
  return {concat(peer.label,
                 refused ? " did not join the push: " : " failed during the push: ", printable(reason)),
          refused};
}

template <class IsOver>
bool Rendezvous::wait_for_each(std::span<const Peer> peers, Time deadline, const IsOver& is_over) const {
  for (Time next_check = Clock::now() + limits::kPeerCheck;;) {
    const std::uint32_t rung = own_->rung();
    const Time now = Clock::now();
    const bool look_for_death = now >= std::min(next_check, deadline);
    if (look_for_death) next_check = now + limits::kPeerCheck;
    // Every one is looked at, so that a refusal is not missed behind a slow peer.
    const auto is_waited_for = [&](const Peer& peer) {
      return !is_over(peer, status_of(peer)) && !(look_for_death && is_over(peer, status_of(peer, true)));
    };
    if (std::ranges::count_if(peers, is_waited_for) == 0) return true;
    if (now >= deadline) return false;
    wait(rung, std::min(next_check, deadline));
  }
}

bool Rendezvous::wait_until_ready(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline, [](const Peer& peer, const Status& status) {
    if (status.stage == Stage::kRefused) throw failure_of(peer, status);
    return status.stage != Stage::kAbsent;
  });
}

bool Rendezvous::wait_until_senders_start(Time deadline) const {
  return wait_for_each(senders(), deadline, [](const Peer& peer, const Status& status) {
    if (status.has_ended() && !status.has_started) throw PeerFailure(failure_of(peer, status).what(), true);
    return status.has_started;
  });
}

bool Rendezvous::wait_until_ended(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline, [](const Peer& /*peer*/, const Status& status) {
    return status.stage != Stage::kReady;
  });
}

bool Rendezvous::wait_for_upstream(Time deadline) const {
  if (!peers_.upstream) return true;
  const Peer upstream{.label = "", .connection = peers_.upstream};
  return wait_for_each({&upstream, 1}, deadline, [this](const Peer& peer, const Status& status) {
    return !peer.connection->is_open() || status.round == round_ || status.has_ended();
  });
}

void Rendezvous::check_external_peers() const {
  for (const Peer& peer : senders()) {
    const Status status = peer.is_external ? status_of(peer, true) : Status{};
    if (status.has_ended() && status.stage != Stage::kDone) throw failure_of(peer, status);
  }
}

std::uint64_t Rendezvous::latest_version() const {
  std::uint64_t latest = 0;
  for (const auto* side : {&senders(), &receivers()}) {
    for (const Peer& peer : *side) latest = std::max(latest, status_of(peer).version);
  }
  return latest;
}

std::string Rendezvous::names_at(const std::vector<Peer>& peers, Stage stage) const {
  constexpr std::size_t kNamed = 4;
  std::string names;
  std::size_t count = 0;
  for (const Peer& peer : peers) {
    if (peer.memory == own_ || status_of(peer).stage != stage) continue;
    if (++count <= kNamed) names += concat(count > 1 ? ", " : "", peer.label);
  }
  return count > kNamed ? concat(names, " and ", count - kNamed, " more") : names;
}

std::string Rendezvous::laggards() const {
  for (const auto* side : {&senders(), &receivers()}) {
    if (const std::string absent = names_at(*side, Stage::kAbsent); !absent.empty())
      return absent + " to join the push";
  }
  const std::string busy = names_at(sends_ ? receivers() : senders(), Stage::kReady);
  return busy.empty() ? "the push to end" : busy + " to go on with the push";
}

}  // namespace shoal::transfer
