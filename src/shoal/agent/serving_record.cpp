#include "shoal/agent/serving_record.h"

#include <algorithm>
#include <utility>

#include "shoal/base/ranges.h"
#include "shoal/wire/codec.h"

namespace shoal::agent {
namespace {

std::string bytes_of(const rpc::Census& census) {
  wire::Frame frame;
  wire::Writer(frame).put(census);
  return frame.body;
}

JsonObject json_of_member(const rpc::MemberSurvey& member) {
  return JsonObject()
      .add("phase", member.phase)
      .add("workers", member.workers)
      .add("running", member.running)
      .add("waiting", member.waiting)
      .add("is_blocked", member.is_blocked);
}

JsonObject json_of_pool(const rpc::PoolSurvey& pool) {
  return JsonObject()
      .add("name", pool.name)
      .add("size", pool.size)
      .add("limit", pool.limit)
      .add("waiting", pool.waiting)
      .add("keys", pool.keys)
      .add("finished", pool.finished)
      .add("replaced", pool.replaced)
      .add("closed", pool.is_closed)
      .add("failure", pool.failure)
      .add("members", transformed(pool.members, json_of_member))
      .add("origins", pool.origins);
}

}  // namespace

void ServingRecord::Pace::note(std::uint64_t new_count, Time now) {
  if (since != kNever && new_count == count) return;
  if (count > 0) longest_pause = std::max(longest_pause, now - since);
  count = new_count;
  since = now;
}

JsonObject ServingRecord::Pace::json(const std::vector<rpc::WorkerId>& origins, std::uint64_t waiting,
                                     Time now) const {
  return JsonObject()
      .add("items", count)
      .add("waiting", waiting)
      .add("origins", origins)
      .add("since_last", std::max(0.0, seconds_in(now - since)))
      .add("longest_pause", seconds_in(longest_pause));
}

bool ServingRecord::update(rpc::Census census, Time now) {
  // The sequencer forgets a closed pool's members.
  for (std::size_t index = 0; index < std::min(census.pools.size(), census_.pools.size()); ++index) {
    rpc::PoolSurvey& pool = census.pools[index];
    if (!pool.is_closed) continue;
    pool.size = census_.pools[index].size;
    for (const rpc::MemberSurvey& member : census_.pools[index].members)
      pool.members.push_back({.phase = "ended", .workers = member.workers});
  }
  paces_.resize(census.queues.size());
  for (std::size_t index = 0; index < paces_.size(); ++index) {
    paces_[index].first.note(census.queues[index].put, now);
    paces_[index].second.note(census.queues[index].taken, now);
  }
  const rpc::Census before = std::exchange(census_, std::move(census));
  return bytes_of(before) != bytes_of(census_);
}

void ServingRecord::add_to(JsonObject& json, Time now) const {
  if (is_empty()) return;
  std::vector<JsonObject> queues;
  for (const rpc::QueueSurvey& queue : census_.queues) {
    const auto& [puts, takes] = paces_[queues.size()];
    queues.push_back(JsonObject()
                         .add("name", queue.name)
                         .add("items", queue.items)
                         .add("most_items", queue.most_items)
                         .add("bytes", queue.bytes)
                         .add("most_bytes", queue.most_bytes)
                         .add("lost", queue.lost)
                         .add("closed", queue.is_closed)
                         .add("puts", puts.json(queue.producers, queue.waiting_puts, now))
                         .add("takes", takes.json(queue.takers, queue.waiting_takes, now)));
  }
  json.add("pools", transformed(census_.pools, json_of_pool)).add("queues", queues);
}

}  // namespace shoal::agent
