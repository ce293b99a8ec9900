#include "shoal/transfer/exports.h"

#include <algorithm>
#include <limits>

namespace shoal::transfer {
namespace {

constexpr std::uint64_t kAll = std::numeric_limits<std::uint64_t>::max();

}  // namespace

Exports::Exports(const Meeting& meeting, std::uint32_t source, std::size_t lanes, std::size_t ring_bytes)
    : own_(meeting.own()),
      receivers_(meeting.receivers()),
      ring_bytes_(ring_bytes),
      read_(receivers_.size()),
      lanes_(lanes) {
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::vector<std::size_t>> groups;
  for (std::size_t peer = 0; peer < receivers_.size(); ++peer) {
    if (receivers_[peer].connection) groups[{receivers_[peer].target, receivers_[peer].host}].push_back(peer);
  }
  for (auto& [key, readers] : groups) {
    std::ranges::rotate(readers, readers.begin() + static_cast<long>(first_carrier(source, readers.size())));
    lanes_.at(key.first).streams.push_back({.readers = std::move(readers)});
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
    for (Stream& stream : lanes_[index].streams) freed = std::min(freed, load(index, stream));
    if (lanes_[index].freed.exchange(freed) != freed) own_.ring();
  }
}

std::uint64_t Exports::load(std::size_t index, Stream& stream) {
  std::uint64_t slowest = kAll;
  for (const std::size_t reader : stream.readers) {
    const Connection& connection = *receivers_[reader].connection;
    if (connection.is_open()) {
      slowest = std::min(slowest, read_[reader]);
    } else if (connection.status().stage == Stage::kDone) {
      stream.loaded = kAll;  // so all of it is on that host
    }
  }
  if (slowest == kAll) return kAll;
  const auto carrier = [&]() -> Connection& {
    return *receivers_[stream.readers[stream.carrier]].connection;
  };
  for (; !carrier().is_open(); ++stream.carrier) {
    if (stream.loaded != kAll) stream.sent = stream.loaded = slowest;
  }
  if (!carrier().has_unsent()) {
    stream.sent = stream.loaded;
    const std::uint64_t written = own_.position(index).load(std::memory_order_acquire);
    Lane& lane = lanes_[index];
    const std::scoped_lock lock(lane.mutex);
    for (auto next = lane.posted.lower_bound(stream.loaded);
         next != lane.posted.end() && next->first < written &&
         stream.loaded - stream.sent < limits::kCourierTurn;
         ++next) {
      const auto& [message, body] = next->second;
      carrier().send(message, body);
      stream.loaded = message.end;
    }
  }
  return std::min(slowest, stream.sent);
}

std::byte* Exports::place_for(std::size_t /*peer*/, const Message& message) {
  if (message.kind != Message::Kind::kPosition) throw Error("it sent a damaged message");
  return nullptr;
}

void Exports::take(std::size_t peer, const Message& message) { read_[peer] = message.end; }

}  // namespace shoal::transfer
