#include "shoal/transfer/meeting.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/text.h"

namespace shoal::transfer {
namespace {

Status given_up(Status status, std::string_view reason) {
  status.stage = status.stage == Stage::kAbsent ? Stage::kRefused : Stage::kFailed;
  reason.copy(status.reason.data(), status.reason.size());
  return status;
}

bool has_ended(const Status& status) {
  return status.stage != Stage::kAbsent && status.stage != Stage::kReady;
}

}  // namespace

Meeting::Meeting(std::shared_ptr<const Port> own, std::vector<Peer> senders, std::vector<Peer> receivers,
                 RoundId round)
    : own_(std::move(own)), senders_(std::move(senders)), receivers_(std::move(receivers)), round_(round) {}

void Meeting::announce(Status status) {
  status.round = round_;
  own_->status(round_).store(status_ = status);
  for (const auto* side : {&senders_, &receivers_}) {
    for (const Peer& peer : *side) peer.port->ring();
  }
}

void Meeting::give_up(std::string_view reason) {
  if (!has_ended(status_)) announce(given_up(status_, reason));
}

Status Meeting::status_of(const Peer& peer, bool look_for_death) const {
  // In this order, so that what a peer said last before it went still counts.
  const bool is_gone = look_for_death && peer.port->is_abandoned();
  Status status = peer.port->status(round_).load();
  if (status.round.series == round_.series && status.round.number > round_.number)
    return given_up({}, "it has gone on to a later push");
  if (status.round != round_) status = {};
  return is_gone && !has_ended(status) ? given_up(status, "its process ended, or closed its end") : status;
}

PeerFailure Meeting::failure_of(const Peer& peer, const Status& status) {
  const std::string_view reason(status.reason.data(), ::strnlen(status.reason.data(), status.reason.size()));
  const bool refused = status.stage == Stage::kRefused;
  return {concat(peer.label,
                 refused ? " did not join the push: " : " failed during the push: ", printable(reason)),
          refused};
}

template <class IsOver>
bool Meeting::wait_for_each(std::span<const Peer> peers, Time deadline, const IsOver& is_over) const {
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

bool Meeting::wait_until_ready(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline, [](const Peer& peer, const Status& status) {
    if (status.stage == Stage::kRefused) throw failure_of(peer, status);
    return status.stage != Stage::kAbsent;
  });
}

bool Meeting::wait_until_ended(std::span<const Peer> peers, Time deadline) const {
  return wait_for_each(peers, deadline,
                       [](const Peer& /*peer*/, const Status& status) { return has_ended(status); });
}

std::uint64_t Meeting::latest_version() const {
  std::uint64_t latest = 0;
  for (const auto* side : {&senders_, &receivers_}) {
    for (const Peer& peer : *side) latest = std::max(latest, status_of(peer).version);
  }
  return latest;
}

bool Meeting::all_borrow() const {
  return std::ranges::all_of(receivers_, [this](const Peer& peer) { return status_of(peer).borrows; });
}

std::string Meeting::names_at(const std::vector<Peer>& peers, Stage stage) const {
  constexpr std::size_t kNamed = 4;
  std::string names;
  std::size_t count = 0;
  for (const Peer& peer : peers) {
    if (peer.port == own_ || status_of(peer).stage != stage) continue;
    if (++count <= kNamed) names += concat(count > 1 ? ", " : "", peer.label);
  }
  return count > kNamed ? concat(names, " and ", count - kNamed, " more") : names;
}

std::string Meeting::laggards() const {
  for (const auto* side : {&senders_, &receivers_}) {
    if (const std::string absent = names_at(*side, Stage::kAbsent); !absent.empty())
      return absent + " to join the push";
  }
  const bool sends = std::ranges::count(senders_, own_, &Peer::port) > 0;
  const std::string busy = names_at(sends ? receivers_ : senders_, Stage::kReady);
  return busy.empty() ? "the push to end" : busy + " to go on with the push";
}

}  // namespace shoal::transfer
