// Work that must not be lost in silence: calls that a stop waits for, and errors that nobody has read.
#include <algorithm>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"

namespace shoal::rpc {

void Sequencer::on(WorkerId /*from*/, Abandon message) {
  if (message.forgives) unread_.forgive(message.call);
  if (ActiveCall* call = find(message.call)) {
    call->abandoned = true;
    call->forgiven = call->forgiven || message.forgives;
  }
}

void Sequencer::note_unread(const ActiveCall& call, const Failure& failure) {
  if (call.forgiven || failure.cause == Failure::Cause::kCancelled) return;
  std::string line = failure.text.substr(0, failure.text.find('\n'));
  if (failure.cause != Failure::Cause::kRaised) {
    line = concat(call_title(call.submit), ", was lost: ", line);
  } else if (!call.errors.empty()) {
    line += " " + call.errors.front();
  }
  unread_.add({.call = call.submit.call, .ends_worker = failure.ends_worker, .line = std::move(line)});
}

// A stop has waited for its calls, or was told not to. A restart waits for nothing, so what it cuts short is
// lost.
void Sequencer::forgive_if_given_up(ActiveCall& call, WorkerId stopped) {
  const bool was_restarted = registry_.latest(stopped) != stopped;
  call.forgiven = call.forgiven || !was_restarted || !is_wanted(call) || constructs(call.submit.route->kind);
}

void Sequencer::note_failed_hook(WorkerId worker) {
  unread_.add({.call = CallId{worker} << kCallCountBits,
               .line = concat("the __shoal_shutdown__() of ", registry_[worker].label(),
                              " failed, as printed above.")});
}

// Neither it nor a call that it is part of has failed, was given up, or is a stream.
bool Sequencer::is_wanted(const ActiveCall& call) const {
  for (const ActiveCall* link = &call;;) {
    if (link->failed || link->suspect || link->abandoned || link->submit.route->kind == CallKind::kStream)
      return false;
    const auto parent = calls_.find(link->submit.parent);
    if (parent == calls_.end() || parent->second.number >= link->number) return true;
    link = &parent->second;
  }
}

bool Sequencer::is_awaited(CallId id, const StopScope& scope) const {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return false;
  const ActiveCall& call = found->second;
  const Route& route = *call.submit.route;
  // A constructor leaves nothing but the actor, which the stop discards.
  if (call.root > scope.horizon || constructs(route.kind) || !is_wanted(call)) return false;
  if (scope.guest != 0 && route.guest != scope.guest) return false;
  const auto is_stopping = [&scope](const Target& target) { return scope.workers.contains(target.worker); };
  // Only its caller can pass on its inputs.
  if (!call.submit.fed && scope.workers.contains(caller_of(id))) return true;
  return call.ranks.empty() ? std::ranges::any_of(route.targets, is_stopping)
                            : std::ranges::any_of(call.ranks, is_stopping, &CallRank::target);
}

std::vector<CallId> Sequencer::awaited_calls(const StopScope& scope) const {
  std::vector<CallId> ids;
  for (const auto& [id, call] : calls_) {
    if (is_awaited(id, scope)) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, [this](CallId id) { return calls_.at(id).number; });
  return ids;
}

Backlog Sequencer::backlog(const StopScope& scope) {
  Backlog backlog;
  for (const CallId id : awaited_calls(scope)) {
    const ActiveCall& call = calls_.at(id);
    backlog.original += call.number <= scope.horizon ? 1 : 0;
    if (++backlog.calls <= limits::kNamedCalls) backlog.lines.push_back(explain(call));
  }
  return backlog;
}

}  // namespace shoal::rpc
