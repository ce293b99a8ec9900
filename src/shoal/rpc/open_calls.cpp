#include "shoal/rpc/open_calls.h"

namespace shoal::rpc {

using recorder::CallNote;
using recorder::Phase;

void OpenCalls::open(const Invoke& invoke, std::uint32_t items, Time now) {
  const auto [found, is_new] = entries_.try_emplace(invoke.call, Entry{.invoke = &invoke, .since = now});
  Entry& entry = found->second;
  entry.items += items;
  if (is_new) restart_clock(entry, now);
  show(entry);
}

void OpenCalls::note_item(CallId call, Time now) {
  const auto found = entries_.find(call);
  if (found == entries_.end()) return;
  if (--found->second.items == 0) {
    close(call, now);
  } else {
    restart_clock(found->second, now);
    show(found->second);
  }
}

void OpenCalls::close(CallId call, Time now) {
  const auto found = entries_.find(call);
  if (found == entries_.end()) return;
  set_due(found->second, kNever);
  entries_.erase(found);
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
  activity_.call = CallNote::of(entry.invoke->call, entry.invoke->method);
  enter(constructs(entry.invoke->kind) ? Phase::kImporting : Phase::kRunning, entry.since);
}

void OpenCalls::restart_clock(Entry& entry, Time now) {
  if (entry.invoke->deadline_ns > 0) set_due(entry, now + Duration(entry.invoke->deadline_ns));
}

void OpenCalls::set_due(Entry& entry, Time due) {
  if (entry.due == due) return;
  deadlines_.erase({std::exchange(entry.due, due), entry.invoke->call});
  if (due != kNever) deadlines_.emplace(due, entry.invoke->call);
  recorder::Deadline earliest;
  if (!deadlines_.empty()) {
    const Entry& first = entries_.at(deadlines_.begin()->second);
    earliest = {.due = first.due,
                .allowed = Duration(first.invoke->deadline_ns),
                .call = CallNote::of(first.invoke->call, first.invoke->method)};
  }
  board_->deadline.store(earliest);
}

}  // namespace shoal::rpc
