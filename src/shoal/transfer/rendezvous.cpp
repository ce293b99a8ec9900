#include "shoal/transfer/rendezvous.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::transfer {

Rendezvous::Rendezvous(std::shared_ptr<const EndMemory> own, std::vector<Peer> senders,
                       std::vector<Peer> receivers, RoundId round, bool spans_hosts)
    : own_(std::move(own)),
      senders_(std::move(senders)),
      receivers_(std::move(receivers)),
      round_(round),
      spans_hosts_(spans_hosts) {}

void Rendezvous::start_io(const std::vector<Peer>& peers, std::shared_ptr<IoHandler> handler) {
  io_ = std::make_unique<IoLoop>(own_, round_, transformed(peers, &Peer::connection), std::move(handler));
}

void Rendezvous::wake_io() const {
  if (io_) io_->wake();
}

void Rendezvous::announce(Status status) {
  status.round = round_;
  status.has_samples = status_.has_samples;
  status.sample_bytes = status_.sample_bytes;
  own_->status(round_).store(status_ = status);
  for (const auto* side : {&senders_, &receivers_}) {
    for (const Peer& peer : *side) {
      if (peer.memory) peer.memory->ring();
    }
  }
  wake_io();
}

void Rendezvous::post_samples(std::string_view samples) {
  own_->write_samples(samples);
  status_.has_samples = true;
  status_.sample_bytes = static_cast<std::uint32_t>(samples.size());
  if (status_.stage == Stage::kReady) announce(status_);
}

std::optional<std::vector<std::string>> Rendezvous::wait_for_samples(Time deadline) const {
  const auto has_them = [](const Peer& peer, const Status& status) {
    if (status.has_ended()) throw failure_of(peer, status);
    return status.has_samples;
  };
  if (!wait_for_each(senders_, deadline, has_them)) return std::nullopt;
  std::vector<std::string> samples;
  for (const Peer& peer : senders_) {
    samples.emplace_back(peer.connection ? peer.connection->samples()
                                         : peer.memory->samples(status_of(peer).sample_bytes));
    has_them(peer, status_of(peer));  // one that has given up may already be writing its next
  }
  return samples;
}

void Rendezvous::give_up(std::string_view reason) {
  if (!status_.has_ended()) announce(status_.given_up(reason));
  stop_io();
}

Status Rendezvous::status_of(const Peer& peer, bool look_for_death) const {
  if (peer.connection) return peer.connection->status();
  // In this order, so that what a peer said last before it went still counts.
  const bool is_gone = look_for_death && peer.memory->is_abandoned();
  Status status = peer.memory->status(round_).load();
  if (status.round.series == round_.series && status.round.number > round_.number)
    return Status{}.given_up("it has gone on to a later push");
  if (status.round != round_) status = {};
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
    own_->wait(rung, std::min(next_check, deadline));
  }
}

bool Rendezvous::wait_until_ready(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline, [](const Peer& peer, const Status& status) {
    if (status.stage == Stage::kRefused) throw failure_of(peer, status);
    return status.stage != Stage::kAbsent;
  });
}

bool Rendezvous::wait_until_senders_start(Time deadline) const {
  return wait_for_each(senders_, deadline, [](const Peer& peer, const Status& status) {
    if (status.has_ended() && !status.has_started) throw PeerFailure(failure_of(peer, status).what(), true);
    return status.has_started;
  });
}

bool Rendezvous::wait_until_ended(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline,
                       [](const Peer& /*peer*/, const Status& status) { return status.has_ended(); });
}

std::uint64_t Rendezvous::latest_version() const {
  std::uint64_t latest = 0;
  for (const auto* side : {&senders_, &receivers_}) {
    for (const Peer& peer : *side) latest = std::max(latest, status_of(peer).version);
  }
  return latest;
}

bool Rendezvous::all_borrow() const {
  return std::ranges::all_of(receivers_, [this](const Peer& peer) { return status_of(peer).borrows; });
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
  for (const auto* side : {&senders_, &receivers_}) {
    if (const std::string absent = names_at(*side, Stage::kAbsent); !absent.empty())
      return absent + " to join the push";
  }
  const bool sends = std::ranges::count(senders_, own_, &Peer::memory) > 0;
  const std::string busy = names_at(sends ? receivers_ : senders_, Stage::kReady);
  return busy.empty() ? "the push to end" : busy + " to go on with the push";
}

}  // namespace shoal::transfer
