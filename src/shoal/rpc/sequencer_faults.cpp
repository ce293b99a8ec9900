// What the sequencer does about errors, deaths and stops, and what it says about calls that take long.
#include <algorithm>
#include <csignal>
#include <map>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"
#include "shoal/sys/console.h"
#include "shoal/sys/process.h"

namespace shoal::rpc {
namespace {

std::string title(const Submit& submit) {
  return concat(submit.route->method, "(), ", call_name(submit.call));
}

}  // namespace

void Sequencer::on(WorkerId from, Raised message) {
  Active* call = leave_seat(from, message.call, message.seat);
  if (call == nullptr) return;
  call->started = true;
  const Member& member = roster_[from];
  if (call->failed || call->suspect) {
    if (call->errors.size() <= limits::kConsequences &&
        std::ranges::count(call->errors, message.summary) == 0) {
      sys::report(concat(member.label(), " also failed in ", title(call->submit), ", after ",
                         call->first_to_fail, ": ", message.summary));
      call->errors.push_back(message.summary);
    }
    retire_if_over(*call);
    return;
  }
  call->first_to_fail = member.label();
  call->errors.push_back(message.summary);
  Failure failure{.text = concat(member.label(), " on ", host_, " failed in ", title(call->submit), "."),
                  .details = std::move(message.traceback),
                  .exception = std::move(message.exception),
                  .rank = member.rank};
  if (call->submit.route->kind == CallKind::kConstructor) failure.ends_worker = from;

  // A rank in a collective sees a dying peer's sockets close before the agent sees the death.
  std::vector<WorkerId> peers;
  for (const Seat& seat : call->seats) {
    if (!seat.done) peers.push_back(seat.target.worker);
  }
  if (peers.empty()) {
    blame(*call, failure);
  } else {
    call->suspect = std::move(failure);
    outbox_->probe(message.call, std::move(peers));
  }
}

void Sequencer::on_probed(CallId call) {
  Active* active = find(call);
  if (active == nullptr || !active->suspect) return;
  blame(*active, *std::exchange(active->suspect, std::nullopt));
  follow_up();
}

void Sequencer::give_up_probes() {
  std::vector<CallId> suspects;
  for (const auto& [id, call] : calls_) {
    if (call.suspect) suspects.push_back(id);
  }
  for (const CallId id : suspects) on_probed(id);
}

void Sequencer::blame(Active& call, const Failure& failure) {
  fail(call, failure);
  retire_if_over(call);
}

// A mesh that lacks an actor is of no use, and its other ranks may be stuck in a rendezvous.
void Sequencer::end_unbuilt_meshes() {
  for (const auto& [route, refusal] : std::exchange(unbuilt_, {})) {
    for (const Target& target : route->targets) {
      stop(target.worker);
      roster_[target.worker].refusal = refusal;
    }
    for (const Target& target : route->targets) fail_calls_on(target.worker);
  }
}

void Sequencer::tell_failure(const Active& call, const Failure& failure) {
  const Submit& submit = call.submit;
  outbox_->send(caller_of(submit.call), Failed{.call = submit.call, .failure = failure});
  if (submit.route->kind != CallKind::kConstructor) return;
  const std::string& mesh = roster_[submit.route->targets.front().worker].mesh;
  const Failure starved{.cause = Failure::Cause::kStopped,
                        .text = concat("the constructor of mesh '", mesh, "' never ran; ready() says why")};
  unbuilt_.emplace_back(submit.route, std::make_shared<const Failure>(
                                          failure.cause == Failure::Cause::kCancelled ? starved : failure));
}

void Sequencer::fail(Active& call, const Failure& failure) {
  if (std::exchange(call.failed, true)) return;
  const CallId id = call.submit.call;
  call.results.clear();
  if (std::exchange(call.votes_missing, 0) > 0) send_to_seats(call, Release{id});
  if (call.submit.route->kind == CallKind::kStream) send_to_seats(call, Resume{.call = id, .items = 0});
  tell_failure(call, failure);
}

void Sequencer::stop(WorkerId worker) {
  Member& member = roster_[worker];
  if (member.refusal) return;
  member.refusal =
      std::make_shared<const Failure>(Failure{.cause = Failure::Cause::kStopped,
                                              .text = concat("mesh '", member.mesh, "' was stopped"),
                                              .rank = member.rank});
  if (holdback_.has_call_for(worker)) {
    draining_.insert(worker);
  } else {
    outbox_->send(worker, Stop{});
  }
  outbox_->end(worker);
}

// In the order in which the worker takes them; held calls last.
std::vector<CallId> Sequencer::calls_on(WorkerId worker) {
  std::vector<CallId> ids;
  for (const auto& [id, call] : calls_) {
    const Route& route = *call.submit.route;
    const auto is_open = [&](const Seat& seat) { return seat.target.worker == worker && !seat.done; };
    if (call.seats.empty()
            ? !route.one_group && std::ranges::count(route.targets, worker, &Target::worker) > 0
            : std::ranges::any_of(call.seats, is_open)) {
      ids.push_back(id);
    }
  }
  std::ranges::sort(ids, {}, [this](CallId id) {
    const Active& call = calls_.at(id);
    return std::tuple(call.seats.empty(), call.place, id);
  });
  return ids;
}

// The other ranks still run what is queued on them: some may have begun, and wait for the rest.
void Sequencer::fail_calls_on(WorkerId worker) {
  const auto refusal = roster_[worker].refusal;
  for (const CallId id : calls_on(worker)) {
    Active& call = calls_.at(id);
    if (call.seats.empty() || !call.submit.fed) {
      drop(call, *refusal);
      continue;
    }
    const auto seat =
        std::ranges::find(call.seats, worker, [](const Seat& any) { return any.target.worker; });
    leave_seat(worker, id, static_cast<std::uint32_t>(seat - call.seats.begin()));
    if (call.suspect && refusal->cause == Failure::Cause::kStopped) continue;
    if (call.suspect && refusal->cause == Failure::Cause::kDied) {
      sys::report(concat(call.first_to_fail, " also failed in ", title(call.submit), ", after ",
                         roster_[worker].label(), ": ", call.errors.front()));
    }
    call.suspect.reset();
    if (!call.failed) call.first_to_fail = roster_[worker].label();
    fail(call, *refusal);
    retire_if_over(call);
  }
}

Failure Sequencer::death_of(WorkerId worker, const Exit& exit) {
  const Member& member = roster_[worker];
  std::string how = exit.trouble;
  if (how.empty()) {
    how = exit.signal != 0 ? "was killed by " + sys::signal_name(exit.signal)
                           : concat("exited with code ", exit.code);
  }
  const std::vector<CallId> calls = calls_on(worker);
  const Active* oldest = calls.empty() ? nullptr : find(calls.front());
  const bool busy = oldest != nullptr && !oldest->seats.empty() && oldest->submit.fed;
  Failure death{.cause = Failure::Cause::kDied,
                .text = concat(member.label(), " on ", host_,
                               member.pid != 0 ? concat(" (pid ", member.pid, ") ") : " ", how,
                               busy ? " during " + title(oldest->submit) : " while idle", "."),
                .rank = member.rank,
                .signal = exit.signal,
                .exit_code = exit.code,
                .ends_worker = worker};
  // With no call left to fail, nobody would hear of it.
  death.printed = std::ranges::all_of(calls, [this](CallId id) { return calls_.at(id).failed; });
  if (death.printed) sys::report(death.text);
  return death;
}

// A stop is no fault, but work that it cut short is worth a line, and a crash is still a crash.
void Sequencer::note_cut_short(WorkerId worker, const Exit& exit) {
  const std::vector<CallId> calls = calls_on(worker);
  const auto lost = std::ranges::find_if(calls, [this](CallId id) {
    const Active& call = calls_.at(id);
    return !call.failed && !call.suspect && call.submit.route->kind != CallKind::kStream &&
           call.submit.route->kind != CallKind::kConstructor;
  });
  if (lost == calls.end()) return;
  Member& member = roster_[worker];
  if (exit.code != 0 || (exit.signal != 0 && exit.signal != SIGKILL)) {
    member.refusal = std::make_shared<const Failure>(death_of(worker, exit));
  } else {
    sys::report(
        concat(member.label(), " was stopped before it finished ", title(calls_.at(*lost).submit), "."));
  }
}

void Sequencer::on_exit(WorkerId worker, const Exit& exit) {
  Member& member = roster_[worker];
  draining_.erase(worker);
  if (!member.refusal) {
    member.refusal = std::make_shared<const Failure>(death_of(worker, exit));
  } else if (member.refusal->cause == Failure::Cause::kStopped) {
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

void Sequencer::on(WorkerId from, Explain message) {
  std::string text;
  if (const Active* subject = find(message.subject)) {
    const Active* source = find(message.source);
    text = source == nullptr ? explain(*subject)
                             : concat(title(subject->submit),
                                      ", is waiting for the result of another call: ", explain(*source));
  }
  outbox_->send(from, Finished{.call = message.call, .results = {Blob(text)}});
}

std::string Sequencer::explain(const Active& call) {
  if (!call.submit.fed) return title(call.submit) + ", is waiting for the result of another call";
  if (!call.seats.empty()) return explain_ranks(call);
  // The caller's oldest call that a push waits for is what holds up the rest.
  const Active* oldest = nullptr;
  for (const auto& [id, other] : calls_) {
    const bool is_awaited = caller_of(id) == caller_of(call.submit.call) && !other.seats.empty() &&
                            (!other.later_pushes.empty() || other.submit.route->kind == CallKind::kPush);
    if (is_awaited && (oldest == nullptr || id < oldest->submit.call)) oldest = &other;
  }
  return concat(title(call.submit), ", waits for a weight push to have its turn",
                oldest == nullptr ? "" : concat(", after an earlier call: ", explain_ranks(*oldest)));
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
  std::map<std::string, std::vector<std::uint32_t>> ranks_by_doing;
  for (const Seat& seat : call.seats) {
    if (seat.done) continue;
    const Active* oldest = oldest_on[seat.target.worker];
    const std::string doing = oldest == nullptr ? "running it" : "still at " + title(oldest->submit);
    ranks_by_doing[doing].push_back(roster_[seat.target.worker].rank);
  }
  std::string text =
      concat(title(call.submit), ", lacks ", call.remaining, " of ", call.seats.size(), " ranks");
  for (auto& [doing, ranks] : ranks_by_doing) {
    std::ranges::sort(ranks);
    text += concat("\n  ", roster_[call.seats.front().target.worker].mesh, "[", rank_list(ranks), "] on ",
                   host_, ": ", doing);
  }
  return text;
}

}  // namespace shoal::rpc
