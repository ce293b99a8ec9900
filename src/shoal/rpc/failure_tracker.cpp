#include "shoal/rpc/failure_tracker.h"

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::rpc {
namespace {

// The list of ranks that failed alike is worded again at once if it has grown by one part in so many.
constexpr std::size_t kNotableGrowth = 64;

void report_consequence(std::string_view who, const ActiveCall& call, std::string_view after,
                        std::string_view error) {
  sys::report(concat(who, " also failed in ", call.title(), ", after ", after, ": ", error));
}

}  // namespace

void FailureTracker::on_error(ActiveCall& call, WorkerId from, Raised error) {
  const WorkerInfo& info = (*registry_)[from];
  if (!call.is_sound()) {
    on_later_error(call, info, error);
    return;
  }
  // In a worker that is stopping, these follow from the stop.
  if (info.refusal && (!calls_->is_wanted(call) || error.summary.starts_with("shoal.Error:")))
    call.forgiven = true;
  call.state = ActiveCall::State::kSuspect;
  Blame& blame = blames_[call.id()];
  blame = {.first_to_fail = info.label(),
           .first_error = {.details = std::move(error.traceback),
                           .exception = std::move(error.exception),
                           .rank = info.rank,
                           .ends_worker = call.kind() == CallKind::kConstructor ? from : kDriver},
           .errors = {error.summary},
           .mesh_of_alike = info.mesh,
           .hosts_of_alike = {info.host},
           .alike = {info.rank}};
  if (const WorkerInfo* stopped = stopped_peer(call, from)) {
    // It may well have been waiting for that peer in a collective, so this is one line and no fault.
    sys::report(concat(info.label(), " did not finish ", call.title(), ", after ", stopped->label(),
                       " was stopped: ", error.summary));
    blame.first_error.printed = blame.is_hushed = call.forgiven = true;
  }
  if (are_queues_closed_ && error.summary.starts_with("shoal.QueueClosed:"))
    blame.first_error.printed = blame.is_hushed = call.forgiven = true;
  std::vector<WorkerId> peers;
  std::ranges::copy(call.missing(), std::back_inserter(peers));
  if (!call.route().needs.empty()) peers.push_back(from);  // so that some agent answers
  std::ranges::copy_if(call.route().needs, std::back_inserter(peers),
                       [this](WorkerId worker) { return !(*registry_)[worker].refusal; });
  if (!peers.empty()) outbox_->probe(call.id(), std::move(peers));
}

// One of the call's other ranks that was stopped and has no calls left, and so has gone or is going.
const WorkerInfo* FailureTracker::stopped_peer(const ActiveCall& call, WorkerId worker) {
  for (const ActiveCall::Rank& rank : call.ranks) {
    const WorkerInfo& peer = (*registry_)[rank.worker];
    if (rank.worker != worker && registry_->load_of(rank.worker).calls == 0 && peer.was_stopped())
      return &peer;
  }
  return nullptr;
}

void FailureTracker::on_later_error(const ActiveCall& call, const WorkerInfo& info, const Raised& error) {
  Blame& blame = blames_.at(call.id());
  if (!blame.alike.empty() && info.mesh == blame.mesh_of_alike &&
      error.traceback == blame.first_error.details) {
    blame.alike.insert(std::ranges::upper_bound(blame.alike, info.rank), info.rank);
    blame.hosts_of_alike.insert(info.host);
    if (!call.has_failed()) return;
    untold_.insert(call.id());
    if (blame.alike.size() - blame.told >= blame.told / kNotableGrowth) tell_of_alike(call.id());
  } else if (!blame.is_hushed && blame.errors.size() <= limits::kConsequences &&
             std::ranges::count(blame.errors, error.summary) == 0) {
    report_consequence(info.label(), call, blame.first_to_fail, error.summary);
    blame.errors.push_back(error.summary);
  }
}

void FailureTracker::tell_of_alike(CallId id) {
  if (untold_.erase(id) == 0) return;
  Blame& blame = blames_.at(id);
  blame.told = blame.alike.size();
  outbox_->send(caller_of(id), FailedAlike{.call = id, .text = who_raised(calls_->at(id))});
}

void FailureTracker::tick() {
  while (!untold_.empty()) tell_of_alike(*untold_.begin());
}

void FailureTracker::forget(CallId call) {
  tell_of_alike(call);
  blames_.erase(call);
}

std::string FailureTracker::who_raised(const ActiveCall& call) const {
  const Blame& blame = blames_.at(call.id());
  const std::string& guest = call.route().guest_name;
  return concat(guest.empty() ? blame.mesh_of_alike : guest, "[", rank_list(blame.alike), "] on ",
                registry_->names_of(blame.hosts_of_alike), " failed in ", call.title(), ".");
}

Failure FailureTracker::blame_first_error(const ActiveCall& call) {
  for (const WorkerId worker : call.route().needs) {
    const WorkerInfo& info = (*registry_)[worker];
    if (!info.refusal || (info.was_stopped() && registry_->latest(worker) == worker)) continue;
    blame_worker(call, worker);
    return *info.refusal;
  }
  Failure& kept = blames_.at(call.id()).first_error;
  Failure failure = kept;
  failure.text = who_raised(call);
  kept.exception = {};  // it may be large, and the call's other ranks may never reply
  return failure;
}

void FailureTracker::blame_worker(const ActiveCall& call, WorkerId worker) {
  if (call.has_failed()) return;
  const WorkerInfo& info = (*registry_)[worker];
  Blame& blame = blames_[call.id()];
  if (call.is_suspect() && info.refusal->cause == Failure::Cause::kDied)
    report_consequence(blame.first_to_fail, call, info.label(), blame.errors.front());
  blame = {.first_to_fail = info.label(), .errors = std::move(blame.errors), .is_hushed = blame.is_hushed};
}

void FailureTracker::tell_caller(const ActiveCall& call, const Failure& failure, bool started) {
  Failed message{.call = call.id(), .failure = failure, .started = started};
  const bool follows_from_end = are_queues_closed_ && failure.cause == Failure::Cause::kClosed;
  message.failure.printed = failure.printed || follows_from_end;
  outbox_->send(call.caller(), std::move(message));
  if (call.forgiven || follows_from_end || failure.cause == Failure::Cause::kCancelled) return;
  std::string line = failure.text.substr(0, failure.text.find('\n'));
  if (failure.cause != Failure::Cause::kRaised && failure.cause != Failure::Cause::kKeyMoved) {
    line = concat(call.title(), ", was lost: ", line);
  } else if (const Blame* blame = find_in(blames_, call.id()); blame && !blame->errors.empty()) {
    line += " " + blame->errors.front();
  }
  unread_.add({.call = call.id(), .ends_worker = failure.ends_worker, .line = std::move(line)});
}

void FailureTracker::on_exit(WorkerId worker, const Exit& exit) {
  const WorkerInfo& info = (*registry_)[worker];
  if (exit.hook_failed) {
    unread_.add({.call = CallId{worker} << kCallCountBits,
                 .line = concat("the __shoal_shutdown__() of ", info.label(), " failed, as printed above.")});
  }
  if (!info.refusal) {
    note_death(worker, exit);
  } else if (info.was_stopped()) {
    note_cut_short(worker, exit);
  }
}

void FailureTracker::note_death(WorkerId worker, const Exit& exit) {
  const WorkerInfo& info = (*registry_)[worker];
  Failure death{.cause = Failure::Cause::kDied,
                .text = concat(info.label(), " on ", registry_->names_of({info.host}), " ", exit.description),
                .rank = info.rank,
                .signal = exit.signal,
                .exit_code = exit.code,
                .ends_worker = worker,
                .host_lost = exit.host_lost};
  // With no call left to fail, nobody would hear of it.
  const auto is_unread = [this](const CallPart& part) {
    const ActiveCall& call = calls_->at(part.call);
    return call.has_failed() || call.route().is_unordered;
  };
  death.printed = std::ranges::all_of(calls_->calls_on(worker), is_unread);
  if (death.printed && !exit.host_lost) sys::report(death.text);
  registry_->refuse(worker, std::make_shared<const Failure>(std::move(death)));
}

// A stop is no fault, but work that it cut short is worth a line, and a crash is still a crash.
void FailureTracker::note_cut_short(WorkerId worker, const Exit& exit) {
  for (const CallPart& part : calls_->calls_on(worker)) {
    const ActiveCall& call = calls_->at(part.call);
    if (!call.is_sound() || call.kind() == CallKind::kStream || constructs(call.kind())) continue;
    if (call.route().is_unordered && !exit.crashed) continue;
    if (exit.crashed) {
      note_death(worker, exit);
    } else {
      sys::report(
          concat((*registry_)[worker].label(), " was stopped before it finished ", call.title(), "."));
    }
    return;
  }
}

}  // namespace shoal::rpc
