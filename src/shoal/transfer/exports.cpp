#include "shoal/transfer/exports.h"

#include <algorithm>
#include <limits>

namespace shoal::transfer {
namespace {

constexpr std::uint64_t kAll = std::numeric_limits<std::uint64_t>::max();

}  // namespace

Exports::Exports(const Rendezvous& rendezvous, std::uint32_t source, std::size_t lanes,
                 std::size_t ring_bytes)
    : rendezvous_(rendezvous),
      ring_bytes_(ring_bytes),
      readers_(rendezvous.receivers().size()),
      lanes_(lanes) {
  const std::vector<Peer>& receivers = rendezvous.receivers();
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::vector<std::size_t>> groups;
  for (std::size_t peer = 0; peer < receivers.size(); ++peer) {
    if (receivers[peer].connection && !receivers[peer].is_external)
      groups[{receivers[peer].target, receivers[peer].host}].push_back(peer);
  }
  for (auto& [key, readers] : groups) {
    const auto first = static_cast<long>(rendezvous.first_carrier(source, readers.size()));
    std::ranges::rotate(readers, readers.begin() + first);
    const Peer& carrier = receivers[readers.front()];
    Flow& flow = lanes_.at(key.first).flows.emplace_back(
        Flow{.readers = readers,
             .is_forwarded = carrier.is_forwarded && rendezvous.status_of(carrier).hears_upstream});
    for (const std::size_t reader : readers) readers_[reader].flow = &flow;
  }
}

void Exports::post(std::size_t lane, const Message& message, const std::byte* body) {
  const std::scoped_lock lock(lanes_[lane].mutex);
  auto& posted = lanes_[lane].posted;
  // It could claim this place only because all that lay a ring before it was freed.
  while (!posted.empty() && posted.begin()->first + ring_bytes_ < message.end) posted.erase(posted.begin());
  posted.try_emplace(message.start, message, body);
}

void Exports::load() {
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    std::uint64_t freed = kAll;
    for (Flow& flow : lanes_[index].flows) freed = std::min(freed, load(index, flow));
    if (lanes_[index].freed.exchange(freed) != freed) rendezvous_.own().ring();
  }
}

std::uint64_t Exports::load(std::size_t index, Flow& flow) {
  std::uint64_t slowest = kAll;
  for (const std::size_t peer : flow.readers) {
    Reader& reader = readers_[peer];
    Connection& connection = *rendezvous_.connections()[peer];
    const Stage stage = reader.has_left ? Stage::kFailed : rendezvous_.status_of(connection).stage;
    if (stage == Stage::kReady) slowest = std::min(slowest, reader.read);
    if (stage == Stage::kDone) flow.loaded = kAll;  // so all of it is on that host
    if (stage != Stage::kReady && !std::exchange(reader.has_left, true)) connection.release_bodies();
  }
  if (slowest == kAll) return kAll;
  for (; readers_[flow.readers[flow.carrier]].has_left; ++flow.carrier) {
    flow.is_forwarded = false;
    if (flow.loaded != kAll) flow.sent = flow.loaded = slowest;
  }
  if (flow.is_forwarded) return slowest;
  Connection& carrier = *rendezvous_.connections()[flow.readers[flow.carrier]];
  if (!carrier.has_unsent()) {
    flow.sent = flow.loaded;
    const std::uint64_t written = rendezvous_.own().position(index).load(std::memory_order_acquire);
    Lane& lane = lanes_[index];
    const std::scoped_lock lock(lane.mutex);
    for (auto next = lane.posted.lower_bound(flow.loaded);
         next != lane.posted.end() && next->first < written && flow.loaded - flow.sent < limits::kIoBudget;
         ++next) {
      const auto& [message, body] = next->second;
      carrier.send(message, body);
      flow.loaded = message.end;
    }
  }
  return std::min(slowest, flow.sent);
}

std::byte* Exports::place_for(std::size_t peer, const Message& message) {
  const bool is_known = message.kind == Message::Kind::kPosition || message.kind == Message::Kind::kResend;
  if (!is_known || readers_[peer].flow == nullptr) throw Error("it sent a damaged message");
  return nullptr;
}

void Exports::take(std::size_t peer, const Message& message) {
  Reader& reader = readers_[peer];
  if (message.kind == Message::Kind::kPosition) {
    reader.read = message.end;
  } else if (reader.flow != nullptr && std::exchange(reader.flow->is_forwarded, false)) {
    reader.flow->sent = reader.flow->loaded = message.end;
  }
}

}  // namespace shoal::transfer
