// The CallInspector's answers to the agent.
#include "shoal/base/limits.h"
#include "shoal/rpc/call_inspector.h"

namespace shoal::rpc {
namespace {

template <class Key>
void keep_oldest(std::map<Key, CallId>& oldest, const Key& key, const ActiveCall& call,
                 const CallTable& calls) {
  const auto [entry, is_new] = oldest.try_emplace(key, call.id());
  if (!is_new && call.number < calls.at(entry->second).number) entry->second = call.id();
}

// As many as a survey lists, of those that come first.
template <class Compare, class Key>
void add_first(std::vector<CallId>& ids, std::vector<const ActiveCall*> calls, Compare compare, Key key) {
  const auto end = calls.begin() + std::min<std::ptrdiff_t>(std::ssize(calls), limits::kSurveyedCalls);
  std::ranges::nth_element(calls, end, compare, key);
  std::ranges::transform(calls.begin(), end, std::back_inserter(ids), &ActiveCall::id);
}

const char* phase_of(const PoolScheduler::Member& member) {
  if (member.is_leaving) return "leaving";
  if (member.refusal) return "ended";
  if (!member.is_ready) return "starting";
  return member.is_admitted ? "serving" : "awaiting-weights";
}

}  // namespace

std::vector<WorkerId> CallInspector::remembered_of(const std::set<WorkerId>& origins) const {
  std::vector<WorkerId> kept;
  std::size_t ended = 0;
  for (const WorkerId origin : std::views::reverse(origins)) {
    const bool has_ended = origin != kDriver && (*registry_)[registry_->latest(origin)].has_exited;
    if (!has_ended || ++ended <= limits::kSurveyedOrigins) kept.push_back(origin);
  }
  std::ranges::reverse(kept);
  return kept;
}

QueueSurvey CallInspector::survey_of(const QueueTable::Queue& queue) const {
  return {.name = queue.name,
          .items = queue.items.size(),
          .most_items = queue.most_items,
          .bytes = queue.bytes,
          .most_bytes = queue.most_bytes,
          .waiting_puts = queue.puts.size(),
          .waiting_takes = queue.takes.size(),
          .put = queue.put,
          .taken = queue.taken,
          .lost = queue.lost,
          .is_closed = queue.is_closed,
          .producers = remembered_of(queue.producers),
          .takers = remembered_of(queue.takers)};
}

CallInspector::Whereabouts CallInspector::whereabouts_of(const ActiveCall& call) const {
  WorkerId worker = kDriver;
  if (!call.is_held()) {
    worker = call.ranks.front().worker;
  } else if (!call.route().targets.empty()) {
    worker = call.route().targets.front().worker;
  } else if (const PoolScheduler::Member* holder = pools_->holder_of_key(call)) {
    worker = holder->ranks.front().worker;
  }
  return {call.kind(), call.route().pool, call.route().queue, worker, call.is_held()};
}

std::vector<CallId> CallInspector::examples(const Children& children) const {
  // The last is the caller, of one that is part of no call. It may be what that caller's task waits for.
  using Likeness = std::tuple<Whereabouts, std::string_view, bool, bool, Whereabouts, WorkerId>;
  std::map<Likeness, CallId> oldest;
  std::vector<const ActiveCall*> all;
  std::vector<const ActiveCall*> given_up;
  for (const ActiveCall& call : calls_->all()) {
    const auto* made = find_in(children, call.id());
    const bool shows_caller = call.is_held() && call.route().targets.empty() && call.submit.parent == 0;
    keep_oldest(oldest,
                Likeness(whereabouts_of(call), call.route().method, call.has_failed(), call.is_async,
                         made != nullptr ? made->begin()->first : Whereabouts(),
                         shows_caller ? call.caller() : kDriver),
                call, *calls_);
    all.push_back(&call);
    if (call.abandoned) given_up.push_back(&call);
  }
  std::vector<CallId> ids = transformed(oldest, [](const auto& entry) { return entry.second; });
  add_first(ids, std::move(all), std::ranges::less(), &ActiveCall::order);
  // A WaitTimeout asks about one of these.
  add_first(ids, std::move(given_up), std::ranges::greater(), &ActiveCall::number);
  return ids;
}

std::vector<CallSurvey> CallInspector::survey(std::vector<CallId> wanted) const {
  Children children;
  for (const ActiveCall& call : calls_->all()) {
    if (call.submit.parent != 0)
      keep_oldest(children[call.submit.parent], whereabouts_of(call), call, *calls_);
  }
  std::ranges::copy(examples(children), std::back_inserter(wanted));

  const Obstacles obstacles = barriers_->obstacles();
  std::vector<CallSurvey> found;
  for (std::unordered_set<CallId> seen; !wanted.empty();) {
    const ActiveCall* call = calls_->find(wanted.back());
    wanted.pop_back();
    if (call == nullptr || !seen.insert(call->id()).second) continue;
    std::ranges::copy(found.emplace_back(survey_of(*call, obstacles)).behind, std::back_inserter(wanted));
    if (const auto* made = find_in(children, call->id()))
      std::ranges::copy(std::views::values(*made), std::back_inserter(wanted));
  }
  std::ranges::sort(found, {}, [this](const CallSurvey& entry) { return calls_->at(entry.id).order(); });
  return found;
}

CallSurvey CallInspector::survey_of(const ActiveCall& call, const Obstacles& obstacles) const {
  const PoolScheduler::Member* holder = pools_->holder_of_key(call);
  CallSurvey entry{.id = call.id(),
                   .parent = call.submit.parent,
                   .method = call.route().method,
                   .kind = call.kind(),
                   .failed = call.has_failed(),
                   .is_async = call.is_async,
                   .sent_ns = call.submit.sent_ns,
                   .pool = call.is_pools() ? call.route().pool : 0,
                   .queue = call.route().queue,
                   .count = call.submit.count,
                   .key = call.submit.key,
                   .key_holder = holder != nullptr ? holder->ranks.front().worker : kDriver,
                   .missing = barriers_->missing_at_gate(call.id())};
  if (const ActiveCall* ahead = first_ahead_of(call, obstacles)) entry.behind.push_back(ahead->id());
  for (const ActiveCall::Rank& rank : call.ranks)
    (rank.done ? entry.finished : entry.missing).push_back(rank.worker);
  return entry;
}

PoolSurvey CallInspector::survey_of(const PoolScheduler::Pool& pool) const {
  const bool has_failed = pool.refusal && pool.refusal->cause != Failure::Cause::kStopped &&
                          pool.refusal->cause != Failure::Cause::kCancelled;
  PoolSurvey entry{.name = pool.name,
                   .size = pool.size,
                   .limit = pool.limit == SIZE_MAX ? 0 : pool.limit,
                   .waiting = pool.waiting.size(),
                   .keys = pool.keys.size(),
                   .finished = pool.finished,
                   .replaced = pool.lost_members,
                   .is_closed = pool.refusal.has_value(),
                   .failure = has_failed ? pool.refusal->text : "",
                   .origins = remembered_of(pool.origins)};
  const auto is_blocked = [this](const Target& rank) { return registry_->load_of(rank.worker).blocking > 0; };
  for (const auto& [index, member] : pool.members) {
    entry.waiting += member->waiting.size();
    entry.members.push_back({.phase = phase_of(*member),
                             .workers = transformed(member->ranks, &Target::worker),
                             .running = member->running,
                             .waiting = member->waiting.size(),
                             .is_blocked = std::ranges::any_of(member->ranks, is_blocked)});
  }
  return entry;
}

Census CallInspector::census() const {
  return {.pools = transformed(pools_->all(), [this](const auto& pool) { return survey_of(pool); }),
          .queues = transformed(queues_->all(), [this](const auto& queue) { return survey_of(queue); })};
}

}  // namespace shoal::rpc
