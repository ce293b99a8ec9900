#include "shoal/rpc/open_calls.h"

#include <algorithm>
#include <vector>

#include "shoal/base/limits.h"

namespace shoal::rpc {
namespace {

using recorder::CallNote;
using recorder::Kind;
using recorder::Outcome;
using recorder::Phase;

Kind recorded_kind(CallKind kind) {
  if (constructs(kind)) return Kind::kConstructor;
  if (kind == CallKind::kPush) return Kind::kPush;
  return kind == CallKind::kStream ? Kind::kStream : Kind::kCall;
}

}  // namespace

void OpenCalls::open(const WorkItem& work, Time now) {
  const auto [found, is_new] = entries_.try_emplace(work.task->invoke.call);
  Entry& entry = found->second;
  entry.items += work.items;
  if (is_new) {
    entry.task = work.task.get();
    entry.since = now;
    begin_event(entry, work.kind == WorkItem::Kind::kStart);
    restart_clock(entry, now);
    if (entry.task->invoke.kind == CallKind::kPush) set_pushing(true, now);
    if (Actor& actor = actors_[entry.event.topic.guest]; actor.open_calls++ == 0) actor.counted_until = now;
  }
  show(entry);
}

void OpenCalls::begin_event(Entry& entry, bool is_first) {
  const Task& task = *entry.task;
  const Invoke& invoke = task.invoke;
  if (is_first)
    entry.fetching =
        std::max(Duration::zero(), task.arrived.load() - std::max(task.sent_for, activity_.since));
  const Duration start = recorder_->on_runs_clock(entry.since - entry.fetching);
  const Duration queued = is_first ? start - Duration(invoke.sent_ns) : Duration::zero();
  entry.event = {.start = start,
                 .length = entry.fetching,
                 .id = invoke.call,
                 .parent = invoke.parent,
                 .queued = std::max(Duration::zero(), queued),
                 .topic = recorder::Topic::of(recorded_kind(invoke.kind), invoke.method, invoke.guest)};
  entry.shown = recorder_->begin(entry.event);
}

void OpenCalls::note_item(CallId call, Time now) {
  const auto found = entries_.find(call);
  if (found == entries_.end()) return;
  if (--found->second.items == 0) {
    close(call, Outcome::kPaused, now);
  } else {
    restart_clock(found->second, now);
    show(found->second);
  }
}

Time OpenCalls::soften_deadline(CallId call) {
  const auto found = entries_.find(call);
  if (found == entries_.end() || found->second.due == kNever) return kNever;
  Entry& entry = found->second;
  const Time due = entry.due;
  set_due(entry, kNever);
  entry.is_soft = true;
  set_due(entry, due + limits::kCancelGrace);
  return due;
}

// A push may keep the loop from running for longer than the grace, and that is no fault of the methods'.
// They get back only what it took of their grace, or frequent pushes would put their end off for ever.
void OpenCalls::set_pushing(bool is_pushing, Time now) {
  if (is_pushing == (softness_ends_ == kNever)) return;
  if (is_pushing) pushing_since_ = now;
  softness_ends_ = is_pushing ? kNever : now;
  if (soft_deadlines_.empty()) return;
  if (!is_pushing) {
    const std::vector in_grace(soft_deadlines_.lower_bound({pushing_since_, 0}),
                               soft_deadlines_.lower_bound({now + limits::kCancelGrace, 0}));
    for (const auto& [due, call] : in_grace)
      set_due(entries_.at(call), now + std::min<Duration>(due - pushing_since_, limits::kCancelGrace));
  }
  show_deadline();
}

void OpenCalls::close(CallId call, Outcome outcome, Time now) {
  const auto found = entries_.find(call);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  entry.event.length += now - entry.since;
  entry.event.unpacking = entry.fetching + std::exchange(entry.task->unpacking, {});
  entry.event.packing = std::exchange(entry.task->packing, {});
  entry.event.outcome = outcome;
  const auto actor = actors_.find(entry.event.topic.guest);
  recorder_->end(entry.shown, entry.event, now - std::exchange(actor->second.counted_until, now));
  if (--actor->second.open_calls == 0 && actor->first != 0) actors_.erase(actor);
  set_due(entry, kNever);
  const bool was_push = entry.task->invoke.kind == CallKind::kPush;
  entries_.erase(found);
  if (was_push) set_pushing(false, now);
  if (entries_.empty()) {
    enter(Phase::kIdle, now);
  } else {
    show(entries_.begin()->second);
  }
}

void OpenCalls::focus(CallId call) {
  const auto found = entries_.find(call);
  if (found != entries_.end() && call != activity_.call.id) show(found->second);
}

void OpenCalls::enter(Phase phase, Time now) {
  // A shutdown has one grace period, whatever calls end in it.
  if (activity_.phase >= Phase::kShuttingDown && phase <= activity_.phase) return;
  activity_.phase = phase;
  activity_.since = now;
  activity_.open_calls = static_cast<std::uint32_t>(entries_.size());
  board_->activity.store(activity_);
}

void OpenCalls::forget_deadlines() {
  for (auto& [call, entry] : entries_) set_due(entry, kNever);
}

void OpenCalls::show(const Entry& entry) {
  activity_.call = CallNote::of(entry.task->invoke.call, entry.task->invoke.method);
  enter(constructs(entry.task->invoke.kind) ? Phase::kImporting : Phase::kRunning, entry.since);
}

void OpenCalls::restart_clock(Entry& entry, Time now) {
  if (entry.task->invoke.deadline_ns > 0) set_due(entry, now + Duration(entry.task->invoke.deadline_ns));
}

void OpenCalls::set_due(Entry& entry, Time due) {
  if (entry.due == due) return;
  auto& deadlines = entry.is_soft ? soft_deadlines_ : deadlines_;
  deadlines.erase({std::exchange(entry.due, due), entry.task->invoke.call});
  if (due != kNever) deadlines.emplace(due, entry.task->invoke.call);
  show_deadline();
}

void OpenCalls::show_deadline() {
  auto next = deadlines_.empty() ? std::pair(kNever, CallId{0}) : *deadlines_.begin();
  if (!soft_deadlines_.empty()) {
    const auto [due, call] = *soft_deadlines_.begin();
    // No push saves one whose grace was over when it began.
    next = std::min(next, {due < pushing_since_ ? due : std::max(due, softness_ends_), call});
  }
  recorder::Deadline earliest;
  if (next.first != kNever) {
    const Entry& first = entries_.at(next.second);
    earliest = {.due = next.first,
                .allowed = Duration(first.task->invoke.deadline_ns),
                .call = CallNote::of(first.task->invoke.call, first.task->invoke.method)};
  }
  board_->deadline.store(earliest);
}

}  // namespace shoal::rpc
