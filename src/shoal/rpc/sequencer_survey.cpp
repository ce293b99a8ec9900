// What the sequencer says about calls that take long.
#include <algorithm>
#include <map>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"

namespace shoal::rpc {

// The unfinished calls that feed it, or that the weight push which it is, or is held behind, waits for.
std::vector<CallId> Sequencer::calls_ahead_of(const Active& call) {
  std::vector<CallId> ahead;
  if (!call.submit.fed) {
    ahead = call.submit.sources;
    std::erase_if(ahead, [this](CallId id) { return !calls_.contains(id); });
  } else if (call.seats.empty()) {
    for (const auto& [id, other] : calls_) {
      const bool is_awaited = !other.later_pushes.empty() || other.submit.route->kind == CallKind::kPush;
      if (is_awaited && caller_of(id) == caller_of(call.submit.call) && id < call.submit.call)
        ahead.push_back(id);
    }
    std::ranges::sort(ahead);
    if (const auto push = gate_before(call)) ahead.push_back(*push);
  }
  return ahead;
}

std::vector<CallSurvey> Sequencer::survey(std::vector<CallId> wanted) {
  // Held calls have no place yet, and come last.
  const auto age = [this](CallId id) {
    const Active& call = calls_.at(id);
    return std::tuple(call.seats.empty(), call.place, id);
  };
  std::vector<CallId> oldest;
  oldest.reserve(calls_.size());
  for (const auto& [id, call] : calls_) oldest.push_back(id);
  const auto end = oldest.begin() + std::min<std::ptrdiff_t>(std::ssize(oldest), limits::kSurveyedCalls);
  std::ranges::nth_element(oldest, end, {}, age);
  wanted.insert(wanted.end(), oldest.begin(), end);

  std::map<decltype(age(0)), CallSurvey> found;
  while (!wanted.empty()) {
    const Active* call = find(wanted.back());
    wanted.pop_back();
    if (call == nullptr || found.contains(age(call->submit.call))) continue;
    const Route& route = *call->submit.route;
    CallSurvey entry{
        .id = call->submit.call, .method = route.method, .kind = route.kind, .failed = call->failed};
    entry.behind = calls_ahead_of(*call);
    entry.behind.resize(std::min<std::size_t>(entry.behind.size(), 1));  // the oldest is the one to explain
    for (const Seat& seat : call->seats)
      (seat.done ? entry.finished : entry.missing).push_back(seat.target.worker);
    if (const auto gate = gates_.find(entry.id); gate != gates_.end()) {
      for (const auto& [worker, marks] : gate->second.marks) {
        if (marks > 0) entry.missing.push_back(worker);
      }
    }
    wanted.insert(wanted.end(), entry.behind.begin(), entry.behind.end());
    found.emplace(age(entry.id), std::move(entry));
  }
  std::vector<CallSurvey> calls;
  calls.reserve(found.size());
  for (auto& [key, entry] : found) calls.push_back(std::move(entry));
  return calls;
}

void Sequencer::on(WorkerId from, Explain message) {
  const Active* subject = find(message.subject);
  outbox_->send(from, Finished{.call = message.call, .results = {Blob(subject ? explain(*subject) : "")}});
}

std::string Sequencer::explain(const Active& call) {
  if (call.submit.fed && !call.seats.empty()) return explain_ranks(call);
  const Active* root = &call;
  for (auto ahead = calls_ahead_of(call); !ahead.empty(); ahead = calls_ahead_of(*root))
    root = find(ahead.front());
  const bool is_known = root != &call && !root->seats.empty();
  if (!call.submit.fed) {
    return concat(call_title(call.submit), ", is waiting for the result of another call",
                  is_known ? concat(": ", explain_ranks(*root)) : "");
  }
  return concat(call_title(call.submit), ", waits for a weight push to have its turn",
                is_known ? concat(", after an earlier call: ", explain_ranks(*root)) : "");
}

std::string Sequencer::explain_ranks(const Active& call) {
  // Streams are passed over, since they may only be waiting for their reader.
  std::unordered_map<WorkerId, const Active*> oldest_on;
  for (const auto& [id, other] : calls_) {
    if (other.place >= call.place || other.submit.route->kind == CallKind::kStream) continue;
    for (const Seat& seat : other.seats) {
      if (seat.done) continue;
      const Active*& oldest = oldest_on[seat.target.worker];
      if (oldest == nullptr || other.place < oldest->place) oldest = &other;
    }
  }
  std::map<std::pair<std::string, std::string>, std::vector<std::uint32_t>> ranks_by_doing;  // and by mesh
  std::map<std::pair<std::string, std::string>, std::set<HostId>> hosts;
  for (const Seat& seat : call.seats) {
    if (seat.done) continue;
    const Active* oldest = oldest_on[seat.target.worker];
    const std::string doing = oldest == nullptr ? "running it" : "still at " + call_title(oldest->submit);
    const Member& member = roster_[seat.target.worker];
    ranks_by_doing[{member.mesh, doing}].push_back(member.rank);
    hosts[{member.mesh, doing}].insert(member.host);
  }
  std::string text =
      concat(call_title(call.submit), ", lacks ", call.remaining, " of ", call.seats.size(), " ranks");
  for (auto& [key, ranks] : ranks_by_doing) {
    std::ranges::sort(ranks);
    text += concat("\n  ", key.first, "[", rank_list(ranks), "] on ", names_of(hosts[key]), ": ", key.second);
  }
  return text;
}

}  // namespace shoal::rpc
