#include "shoal/transfer/exports.h"

#include <algorithm>
#include <limits>

namespace shoal::transfer {
namespace {

constexpr std::uint64_t kAll = std::numeric_limits<std::uint64_t>::max();

}  // namespace

Exports::Exports(const Rendezvous& rendezvous, std::uint32_t source, std::size_t lanes,
                 std::size_t ring_bytes)
    : own_(rendezvous.own()),
      receivers_(rendezvous.receivers()),
      ring_bytes_(ring_bytes),
      read_(receivers_.size()),
      lanes_(lanes) {
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::vector<std::size_t>> groups;
  for (std::size_t peer = 0; peer < receivers_.size(); ++peer) {
    if (receivers_[peer].connection) groups[{receivers_[peer].target, receivers_[peer].host}].push_back(peer);
  }
  for (auto& [key, readers] : groups) {
    std::ranges::rotate(readers, readers.begin() + static_cast<long>(first_carrier(source, readers.size())));
    lanes_.at(key.first).flows.push_back({.readers = std::move(readers)});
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
    if (lanes_[index].freed.exchange(freed) != freed) own_.ring();
  }
}

std::uint64_t Exports::load(std::size_t index, Flow& flow) {
  std::uint64_t slowest = kAll;
  for (const std::size_t reader : flow.readers) {
    const Connection& connection = *receivers_[reader].connection;
    if (connection.is_open()) {
      slowest = std::min(slowest, read_[reader]);
    } else if (connection.status().stage == Stage::kDone) {
      flow.loaded = kAll;  // so all of it is on that host
    }
  }
  if (slowest == kAll) return kAll;
  const auto carrier = [&]() -> Connection& { return *receivers_[flow.readers[flow.carrier]].connection; };
  for (; !carrier().is_open(); ++flow.carrier) {
    if (flow.loaded != kAll) flow.sent = flow.loaded = slowest;
  }
  if (!carrier().has_unsent()) {
    flow.sent = flow.loaded;
    const std::uint64_t written = own_.position(index).load(std::memory_order_acquire);
    Lane& lane = lanes_[index];
    const std::scoped_lock lock(lane.mutex);
    for (auto next = lane.posted.lower_bound(flow.loaded);
         next != lane.posted.end() && next->first < written && flow.loaded - flow.sent < limits::kIoBudget;
         ++next) {
      const auto& [message, body] = next->second;
      carrier().send(message, body);
      flow.loaded = message.end;
    }
  }
  return std::min(slowest, flow.sent);
}

std::byte* Exports::place_for(std::size_t /*peer*/, const Message& message) {
  if (message.kind != Message::Kind::kPosition) throw Error("it sent a damaged message");
  return nullptr;
}

void Exports::take(std::size_t peer, const Message& message) { read_[peer] = message.end; }

}  // namespace shoal::transfer
