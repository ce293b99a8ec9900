// What the sequencer says about calls that take long.
#include <algorithm>
#include <map>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"

namespace shoal::rpc {

// The unfinished calls that feed it, or that the weight push which it is, or is held behind, waits for.
std::vector<CallId> Sequencer::calls_ahead_of(const ActiveCall& call) {
  std::vector<CallId> ahead;
  if (!call.submit.fed) {
    ahead = call.submit.sources;
    std::erase_if(ahead, [this](CallId id) { return !calls_.contains(id); });
  } else if (call.ranks.empty()) {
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
    const ActiveCall& call = calls_.at(id);
    return std::tuple(call.ranks.empty(), call.place, id);
  };
  std::vector<CallId> oldest;
  oldest.reserve(calls_.size());
  for (const auto& [id, call] : calls_) oldest.push_back(id);
  const auto end = oldest.begin() + std::min<std::ptrdiff_t>(std::ssize(oldest), limits::kSurveyedCalls);
  std::ranges::nth_element(oldest, end, {}, age);
  wanted.insert(wanted.end(), oldest.begin(), end);

  std::map<decltype(age(0)), CallSurvey> found;
  while (!wanted.empty()) {
    const ActiveCall* call = find(wanted.back());
    wanted.pop_back();
    if (call == nullptr || found.contains(age(call->submit.call))) continue;
    const Route& route = *call->submit.route;
    CallSurvey entry{
        .id = call->submit.call, .method = route.method, .kind = route.kind, .failed = call->failed};
    entry.behind = calls_ahead_of(*call);
    entry.behind.resize(std::min<std::size_t>(entry.behind.size(), 1));  // the oldest is the one to explain
    for (const CallRank& rank : call->ranks)
      (rank.done ? entry.finished : entry.missing).push_back(rank.target.worker);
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
  const ActiveCall* call = find(message.about);
  outbox_->send(from, Finished{.call = message.call, .results = {Blob(call ? explain(*call) : "")}});
}

std::string Sequencer::explain(const ActiveCall& call) {
  if (call.submit.fed && !call.ranks.empty()) return explain_ranks(call);
  const ActiveCall* root = &call;
  for (auto ahead = calls_ahead_of(call); !ahead.empty(); ahead = calls_ahead_of(*root))
    root = find(ahead.front());
  const bool is_known = root != &call && !root->ranks.empty();
  if (!call.submit.fed) {
    return concat(call_title(call.submit), ", is waiting for the result of another call",
                  is_known ? concat(": ", explain_ranks(*root)) : "");
  }
  return concat(call_title(call.submit), ", waits for a weight push to have its turn",
                is_known ? concat(", after an earlier call: ", explain_ranks(*root)) : "");
}

std::string Sequencer::explain_ranks(const ActiveCall& call) {
  // Streams are passed over, since they may only be waiting for their reader.
  std::unordered_map<WorkerId, const ActiveCall*> oldest_on;
  for (const auto& [id, other] : calls_) {
    if (other.place >= call.place || other.submit.route->kind == CallKind::kStream) continue;
    for (const CallRank& rank : other.ranks) {
      if (rank.done) continue;
      const ActiveCall*& oldest = oldest_on[rank.target.worker];
      if (oldest == nullptr || other.place < oldest->place) oldest = &other;
    }
  }
  std::map<std::pair<std::string, std::string>, std::vector<std::uint32_t>> ranks_by_doing;  // and by mesh
  std::map<std::pair<std::string, std::string>, std::set<HostId>> hosts;
  for (const CallRank& rank : call.ranks) {
    if (rank.done) continue;
    const ActiveCall* oldest = oldest_on[rank.target.worker];
    const std::string doing = oldest == nullptr ? "running it" : "still at " + call_title(oldest->submit);
    const WorkerInfo& info = registry_[rank.target.worker];
    ranks_by_doing[{info.mesh, doing}].push_back(info.rank);
    hosts[{info.mesh, doing}].insert(info.host);
  }
  std::string text =
      concat(call_title(call.submit), ", lacks ", call.remaining, " of ", call.ranks.size(), " ranks");
  for (auto& [key, ranks] : ranks_by_doing) {
    std::ranges::sort(ranks);
    text += concat("\n  ", key.first, "[", rank_list(ranks), "] on ", names_of(hosts[key]), ": ", key.second);
  }
  return text;
}

}  // namespace shoal::rpc
