#include "shoal/rpc/unread_errors.h"

#include "shoal/base/limits.h"

namespace shoal::rpc {

void UnreadErrors::add(Entry entry) {
  if (read_ends_.contains(entry.ends_worker)) return;
  // A program may drop failed calls for a week.
  if (entries_.size() >= limits::kDescribedErrors) entry.line = call_name(entry.call);
  entries_.emplace(entry.call, std::move(entry));
}

void UnreadErrors::on(const ErrorRead& message) {
  entries_.erase(message.call);
  if (message.ends_worker == kDriver || !read_ends_.insert(message.ends_worker).second) return;
  std::erase_if(entries_, [&](const auto& entry) { return entry.second.ends_worker == message.ends_worker; });
}

void UnreadErrors::forgive_calls_of(WorkerId caller) {
  // The first number is no call's: it stands for the worker's shutdown hook.
  entries_.erase(entries_.upper_bound(CallId{caller} << kCallCountBits),
                 entries_.lower_bound(CallId{caller + 1} << kCallCountBits));
}

std::vector<UnreadErrors::Entry> UnreadErrors::list() const {
  std::vector<Entry> causes;
  std::set<WorkerId> ends;
  for (const auto& [call, entry] : entries_) {
    if (entry.ends_worker == kDriver || ends.insert(entry.ends_worker).second) causes.push_back(entry);
  }
  return causes;
}

}  // namespace shoal::rpc
