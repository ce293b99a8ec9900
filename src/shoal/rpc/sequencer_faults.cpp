// What the sequencer does about errors, deaths, stops and restarts.
#include <algorithm>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"
#include "shoal/sys/report.h"

namespace shoal::rpc {
namespace {

std::shared_ptr<const Failure> stop_failure(const WorkerInfo& info, std::string text) {
  return std::make_shared<const Failure>(
      Failure{.cause = Failure::Cause::kStopped, .text = std::move(text), .rank = info.rank});
}

}  // namespace

void Sequencer::on(WorkerId from, Raised message) {
  ActiveCall* call = finish_rank(from, message.call, message.call_rank);
  if (call == nullptr) return;
  call->started = true;
  const WorkerInfo& info = registry_[from];
  if (is_replaced_in(*call, from)) {
    retire_if_over(*call);
    return;
  }
  if (call->failed || call->suspect) {
    note_later_error(*call, info, message);
    retire_if_over(*call);
    return;
  }
  // In a worker that is stopping, these follow from the stop.
  if (info.refusal && (!is_wanted(*call) || message.summary.starts_with("shoal.Error:")))
    call->forgiven = true;
  call->first_to_fail = info.label();
  call->errors.push_back(message.summary);
  call->first_traceback = message.traceback;
  call->alike = {info.rank};
  call->mesh_of_alike = info.mesh;
  call->hosts_of_alike = {info.host};
  call->suspect = {.details = std::move(message.traceback),
                   .exception = std::move(message.exception),
                   .rank = info.rank,
                   .ends_worker = call->submit.route->kind == CallKind::kConstructor ? from : kDriver};
  if (const WorkerInfo* stopped = stopped_peer(*call, from)) {
    // It may well have been waiting for that peer in a collective, so this is one line and no fault.
    sys::report(concat(info.label(), " did not finish ", call_title(call->submit), ", after ",
                       stopped->label(), " was stopped: ", message.summary));
    call->suspect->printed = call->is_hushed = call->forgiven = true;
  }

  // A rank in a collective sees a dying peer's sockets close before the agent sees the death.
  std::vector<WorkerId> peers;
  for (const CallRank& rank : call->ranks) {
    if (!rank.done) peers.push_back(rank.target.worker);
  }
  if (!peers.empty()) outbox_->probe(message.call, std::move(peers));
  retire_if_over(*call);
}

// One of the call's other ranks that was stopped and has no calls left, and so has gone or is going.
const WorkerInfo* Sequencer::stopped_peer(const ActiveCall& call, WorkerId worker) {
  for (const CallRank& rank : call.ranks) {
    const WorkerInfo& peer = registry_[rank.target.worker];
    if (rank.target.worker != worker && peer.load == 0 && peer.refusal &&
        peer.refusal->cause == Failure::Cause::kStopped)
      return &peer;
  }
  return nullptr;
}

void Sequencer::note_later_error(ActiveCall& call, const WorkerInfo& info, const Raised& message) {
  if (!call.alike.empty() && info.mesh == call.mesh_of_alike && message.traceback == call.first_traceback) {
    call.alike.insert(std::ranges::upper_bound(call.alike, info.rank), info.rank);
    call.hosts_of_alike.insert(info.host);
    if (call.failed)
      outbox_->send(caller_of(message.call), FailedAlike{.call = message.call, .text = who_raised(call)});
  } else if (!call.is_hushed && call.errors.size() <= limits::kConsequences &&
             std::ranges::count(call.errors, message.summary) == 0) {
    sys::report(concat(info.label(), " also failed in ", call_title(call.submit), ", after ",
                       call.first_to_fail, ": ", message.summary));
    call.errors.push_back(message.summary);
  }
}

std::string Sequencer::names_of(const std::set<HostId>& hosts) const {
  const std::string& first = hosts_.at(*hosts.begin());
  if (hosts.size() == 1) return first;
  return concat(first, " and ",
                hosts.size() == 2 ? hosts_.at(*hosts.rbegin()) : concat(hosts.size() - 1, " more hosts"));
}

std::string Sequencer::who_raised(const ActiveCall& call) {
  const std::string& guest = call.submit.route->guest_name;
  return concat(guest.empty() ? call.mesh_of_alike : guest, "[", rank_list(call.alike), "] on ",
                names_of(call.hosts_of_alike), " failed in ", call_title(call.submit), ".");
}

void Sequencer::blame_suspect(ActiveCall& call) {
  Failure failure = *std::exchange(call.suspect, std::nullopt);
  failure.text = who_raised(call);
  fail(call, failure);
}

void Sequencer::on_probed(CallId call) {
  ActiveCall* active = find(call);
  if (active == nullptr || !active->suspect) return;
  blame_suspect(*active);
  follow_up();
}

void Sequencer::give_up_probes() {
  std::vector<CallId> suspects;
  for (const auto& [id, call] : calls_) {
    if (call.suspect) suspects.push_back(id);
  }
  for (const CallId id : suspects) on_probed(id);
}

// A mesh that lacks an actor is of no use, and its other ranks may be stuck in a rendezvous.
void Sequencer::end_unbuilt_meshes() {
  for (const auto& [route, refusal] : std::exchange(unbuilt_, {})) {
    for (const Target& target : route->targets) {
      stop(target.worker, refusal, refusal->text);
      registry_[target.worker].refusal = refusal;
    }
    for (const Target& target : route->targets) fail_calls_on(target.worker);
  }
}

void Sequencer::tell_failure(const ActiveCall& call, const Failure& failure) {
  const Submit& submit = call.submit;
  outbox_->send(caller_of(submit.call), Failed{.call = submit.call, .failure = failure});
  note_unread(call, failure);
  if (submit.route->kind != CallKind::kConstructor) return;
  const std::string& mesh = registry_[submit.route->targets.front().worker].mesh;
  const Failure never_ran{.cause = Failure::Cause::kStopped,
                          .text = concat("the constructor of mesh '", mesh, "' never ran; ready() says why")};
  unbuilt_.emplace_back(submit.route, std::make_shared<const Failure>(
                                          failure.cause == Failure::Cause::kCancelled ? never_ran : failure));
}

void Sequencer::fail(ActiveCall& call, const Failure& failure) {
  if (std::exchange(call.failed, true)) return;
  const CallId id = call.submit.call;
  call.results.clear();
  if (std::exchange(call.votes_missing, 0) > 0) send_to_ranks(call, Release{id});
  if (call.submit.route->kind == CallKind::kStream || call.submit.route->sources > 0)
    send_to_ranks(call, Resume{.call = id, .items = 0});
  tell_failure(call, failure);
}

void Sequencer::stop(WorkerId worker) {
  const WorkerInfo& info = registry_[worker];
  stop(worker, stop_failure(info, concat("mesh '", info.mesh, "' was stopped")), "");
}

void Sequencer::stop(WorkerId worker, std::shared_ptr<const Failure> refusal, const std::string& reason) {
  WorkerInfo& info = registry_[worker];
  if (info.refusal) return;
  info.refusal = std::move(refusal);
  outbox_->end(worker, reason);
  if (pending_.has_call_for(worker)) {
    draining_.insert(worker);
  } else {
    outbox_->send(worker, Stop{});
  }
}

// Its successor has a constructor of its own, so the ranks that share this one can do without it.
bool Sequencer::is_replaced_in(const ActiveCall& call, WorkerId worker) {
  return constructs(call.submit.route->kind) && registry_.latest(worker) != worker;
}

// In one step with the constructor, so that no call reaches a new worker ahead of it.
void Sequencer::replace_workers(const Route& constructor) {
  for (const Target& target : constructor.targets) {
    const WorkerId old = std::exchange(registry_[registry_[target.worker].origin].latest, target.worker);
    if (old != target.worker)
      stop(old, stop_failure(registry_[old], registry_[old].label() + " was restarted"),
           "replaced by a restart");
  }
}

// In the order in which the worker takes them; held calls last.
std::vector<CallId> Sequencer::calls_on(WorkerId worker) {
  std::vector<CallId> ids;
  for (const auto& [id, call] : calls_) {
    const Route& route = *call.submit.route;
    const auto is_open = [&](const CallRank& rank) { return rank.target.worker == worker && !rank.done; };
    if (call.ranks.empty()
            ? !route.one_group && std::ranges::count(route.targets, worker, &Target::worker) > 0
            : std::ranges::any_of(call.ranks, is_open)) {
      ids.push_back(id);
    }
  }
  std::ranges::sort(ids, {}, [this](CallId id) {
    const ActiveCall& call = calls_.at(id);
    return std::tuple(call.ranks.empty(), call.place, id);
  });
  return ids;
}

// The other ranks still run what is queued on them: some may have begun, and wait for the rest.
void Sequencer::fail_calls_on(WorkerId worker) {
  const auto refusal = registry_[worker].refusal;
  for (const CallId id : calls_on(worker)) {
    ActiveCall& call = calls_.at(id);
    const bool is_replaced = is_replaced_in(call, worker);
    if (refusal->cause == Failure::Cause::kStopped && !call.suspect) forgive_if_given_up(call, worker);
    if (call.ranks.empty() || (!call.submit.fed && !is_replaced)) {
      drop(call, *refusal);
      continue;
    }
    const auto rank =
        std::ranges::find(call.ranks, worker, [](const CallRank& any) { return any.target.worker; });
    finish_rank(worker, id, static_cast<std::uint32_t>(rank - call.ranks.begin()));
    if (is_replaced || (call.suspect && refusal->cause == Failure::Cause::kStopped)) {
      retire_if_over(call);
      continue;
    }
    if (call.suspect && refusal->cause == Failure::Cause::kDied) {
      sys::report(concat(call.first_to_fail, " also failed in ", call_title(call.submit), ", after ",
                         registry_[worker].label(), ": ", call.errors.front()));
    }
    if (std::exchange(call.suspect, std::nullopt)) call.alike.clear();
    if (!call.failed) call.first_to_fail = registry_[worker].label();
    fail(call, *refusal);
    retire_if_over(call);
  }
}

Failure Sequencer::death_of(WorkerId worker, const Exit& exit) {
  const WorkerInfo& info = registry_[worker];
  const std::vector<CallId> calls = calls_on(worker);
  Failure death{.cause = Failure::Cause::kDied,
                .text = concat(info.label(), " on ", hosts_.at(info.host), " ", exit.description),
                .rank = info.rank,
                .signal = exit.signal,
                .exit_code = exit.code,
                .ends_worker = worker,
                .host_lost = exit.host_lost};
  // With no call left to fail, nobody would hear of it.
  death.printed = std::ranges::all_of(calls, [this](CallId id) { return calls_.at(id).failed; });
  if (death.printed && !exit.host_lost) sys::report(death.text);
  return death;
}

// A stop is no fault, but work that it cut short is worth a line, and a crash is still a crash.
void Sequencer::note_cut_short(WorkerId worker, const Exit& exit) {
  const std::vector<CallId> calls = calls_on(worker);
  const auto lost = std::ranges::find_if(calls, [this](CallId id) {
    const ActiveCall& call = calls_.at(id);
    return !call.failed && !call.suspect && call.submit.route->kind != CallKind::kStream &&
           !constructs(call.submit.route->kind);
  });
  if (lost == calls.end()) return;
  WorkerInfo& info = registry_[worker];
  if (exit.crashed) {
    info.refusal = std::make_shared<const Failure>(death_of(worker, exit));
  } else {
    sys::report(
        concat(info.label(), " was stopped before it finished ", call_title(calls_.at(*lost).submit), "."));
  }
}

void Sequencer::on_exit(WorkerId worker, const Exit& exit) {
  WorkerInfo& info = registry_[worker];
  draining_.erase(worker);
  if (exit.hook_failed) note_failed_hook(worker);
  if (!info.refusal) {
    info.refusal = std::make_shared<const Failure>(death_of(worker, exit));
  } else if (info.refusal->cause == Failure::Cause::kStopped) {
    note_cut_short(worker, exit);
  }
  fail_calls_on(worker);

  // Its own calls go on, but for those that only it could feed or read.
  std::vector<CallId> orphans;
  for (const auto& [id, call] : calls_) {
    if (caller_of(id) == worker) orphans.push_back(id);
  }
  for (const CallId id : orphans) {
    const Submit& submit = calls_.at(id).submit;
    if (!submit.fed || submit.route->kind == CallKind::kStream) on(worker, Resume{.call = id, .items = 0});
  }
  follow_up();
}

}  // namespace shoal::rpc
