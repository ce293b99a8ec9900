#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "shoal/rpc/messages.h"
#include "shoal/rpc/pending_calls.h"
#include "shoal/rpc/registry.h"
#include "shoal/rpc/unread_errors.h"

namespace shoal::rpc {

// How a worker's process ended.
struct Exit {
  std::int32_t signal = 0;
  std::int32_t code = 0;
  bool crashed = false;       // by itself or by another's hand, even if it was being stopped
  std::string description{};  // what follows the worker's name in the report of its death
  bool host_lost = false;
  bool hook_failed = false;  // a shutdown hook raised, or did not get to its end
  static auto fields(auto& self) {
    return std::tie(self.signal, self.code, self.crashed, self.description, self.host_lost, self.hook_failed);
  }
};

// An unfinished call, for `shoal doctor`.
struct CallSurvey {
  CallId id = 0;
  std::string method{};
  CallKind kind = CallKind::kMethod;
  bool failed = false;
  std::vector<CallId> behind{};  // the calls that must finish before it can be run
  std::vector<WorkerId> finished{};
  std::vector<WorkerId> missing{};
  static auto fields(auto& self) {
    return std::tie(self.id, self.method, self.kind, self.failed, self.behind, self.finished, self.missing);
  }
};

// Which calls a stop waits for: those made up to a moment, and those that they make in turn.
struct StopScope {
  std::uint64_t horizon = 0;  // what submitted() was at that moment
  std::unordered_set<WorkerId> workers{};
  std::uint32_t guest = 0;  // if not zero, only that actor's calls
};

struct Backlog {
  std::size_t calls = 0;
  std::size_t original = 0;          // of those, how many were made before the stop
  std::vector<std::string> lines{};  // about the oldest
};

// Puts the calls of every process of a run into one order, and gathers the ranks' replies.
//
// It queues a call on all its ranks in one step, and links keep order, so ranks that share calls see them
// in the same order. It does no I/O and reads no clock. One thread at a time.
class Sequencer {
 public:
  // None of these may call back into the sequencer.
  class Outbox {
   public:
    // To a worker, or to any process as a caller.
    virtual void send(WorkerId to, FromSequencer message) = 0;
    // Asks for on_exit() of those workers that are dying now, and then on_probed().
    virtual void probe(CallId call, std::vector<WorkerId> workers) = 0;
    // Ends the worker's process if it has not ended itself after a grace period.
    virtual void end(WorkerId worker, const std::string& reason) = 0;

    Outbox(const Outbox&) = delete;
    Outbox& operator=(const Outbox&) = delete;
    virtual ~Outbox() = default;

   protected:
    Outbox() = default;
  };

  Sequencer(Outbox& outbox, std::string host) : outbox_(&outbox), hosts_{std::move(host)} {}

  // The next HostId is its.
  void add_host(std::string name) { hosts_.push_back(std::move(name)); }
  Registry& registry() { return registry_; }

  // Throws an Error if the message makes no sense.
  void handle(WorkerId from, ToSequencer message);
  void on_probed(CallId call);
  // For when no probe will ever be answered.
  void give_up_probes();
  void on_exit(WorkerId worker, const Exit& exit);
  // The worker takes no new calls, and ends after those it has.
  void stop(WorkerId worker);

  // From here on, a call that finds its mesh stopped is a straggler of the run's end, and no lost work.
  void note_closing() { is_closing_ = true; }

  // The oldest unfinished calls, those in `wanted`, and those that they are behind. Oldest first.
  std::vector<CallSurvey> survey(std::vector<CallId> wanted);

  [[nodiscard]] std::uint64_t submitted() const { return submitted_; }
  [[nodiscard]] bool is_awaited(CallId id, const StopScope& scope) const;
  // Oldest first.
  [[nodiscard]] std::vector<CallId> awaited_calls(const StopScope& scope) const;
  Backlog backlog(const StopScope& scope);
  [[nodiscard]] const UnreadErrors& unread_errors() const { return unread_; }

  // How many replies the call lacks; at least 1.
  [[nodiscard]] std::size_t replies_due(CallId call) const;
  // True while a reply may let held calls go.
  [[nodiscard]] bool eager() const { return !pending_.empty(); }

 private:
  struct CallRank {
    Target target;
    bool done = false;
  };

  // A call from its submission until every rank has replied, which may be long after it has failed.
  struct ActiveCall {
    Submit submit{};
    std::vector<CallRank> ranks{};  // empty while it is held back
    std::uint64_t place = 0;        // in the one order
    std::uint64_t number = 0;       // in the order of submission
    std::uint64_t root = 0;         // the number of the call that it is part of, or its own
    bool abandoned = false;
    bool forgiven = false;  // its failure does not fail the program
    std::size_t remaining = 0;
    Blobs results{};
    bool failed = false;
    std::optional<Failure> suspect{};   // a rank's error, while its peers are probed
    std::string first_to_fail{};        // a worker's label
    std::vector<std::string> errors{};  // the different ones so far
    bool is_hushed = false;             // its errors follow from a stop
    std::string first_traceback{};
    std::string mesh_of_alike{};
    std::set<HostId> hosts_of_alike{};
    std::vector<std::uint32_t> alike{};  // the ranks that raised the first error, in order
    std::size_t votes_missing = 0;       // of a cancel
    bool started = false;                // as far as is known
    std::size_t earlier_calls = 0;       // that a push still waits for
    std::vector<CallId> later_pushes{};  // that wait for this call
  };

  // A push that is due, and waits until its ranks are between calls.
  struct Gate {
    std::map<WorkerId, std::size_t>
        marks;  // those that have not come back, for each worker that was sent any

    [[nodiscard]] bool is_clear() const;
  };

  void on(WorkerId from, Submit message);
  void on(WorkerId from, Feed message);
  void on(WorkerId from, Cancel message);
  void on(WorkerId from, Resume message);
  void on(WorkerId from, const FindMesh& message);
  void on(WorkerId from, const FindVersion& message);
  void on(WorkerId from, Explain message);
  void on(WorkerId from, Returned message);
  void on(WorkerId from, Raised message);
  void on(WorkerId from, Yielded message);
  void on(WorkerId from, Vote message);
  void on(WorkerId from, Mark message);
  void on(WorkerId from, Abandon message);
  void on(WorkerId /*from*/, const ErrorRead& message) { unread_.on(message); }
  void on(WorkerId /*from*/, NoteChannel message) { registry_.on(std::move(message)); }

  ActiveCall* find(CallId call);
  void validate(WorkerId from, const Submit& submit);
  const Failure* refusal_among(const Route& route, std::optional<std::uint32_t> group, bool was_held);
  void note_earlier_calls(ActiveCall& push);
  void dispatch(ActiveCall& call, bool was_held);
  void follow_up();
  void release_held();
  void send_to_ranks(const ActiveCall& call, const FromSequencer& message);

  static bool is_early(const ActiveCall& call);
  void mark(CallId push, Gate& gate, WorkerId worker);
  void advance_gates();
  [[nodiscard]] std::unordered_set<WorkerId> awaited_workers() const;
  // Another caller's push that has marked one of the call's workers.
  [[nodiscard]] std::optional<CallId> gate_before(const ActiveCall& call) const;
  void note_at_gates(const ActiveCall& call);

  // The call, now without that rank. Null if the call was dropped.
  ActiveCall* finish_rank(WorkerId from, CallId id, std::uint32_t call_rank);
  void fail(ActiveCall& call, const Failure& failure);
  // For a call that no rank has started.
  void drop(ActiveCall& call, const Failure& failure);
  void retire_if_over(ActiveCall& call);
  void retire(ActiveCall& call);

  [[nodiscard]] bool is_wanted(const ActiveCall& call) const;
  void forgive_if_given_up(ActiveCall& call, WorkerId stopped);
  void note_failed_hook(WorkerId worker);
  void note_unread(const ActiveCall& call, const Failure& failure);

  bool is_replaced_in(const ActiveCall& call, WorkerId worker);
  void replace_workers(const Route& constructor);
  void stop(WorkerId worker, std::shared_ptr<const Failure> refusal, const std::string& reason);
  const WorkerInfo* stopped_peer(const ActiveCall& call, WorkerId worker);
  void note_later_error(ActiveCall& call, const WorkerInfo& info, const Raised& message);
  [[nodiscard]] std::string names_of(const std::set<HostId>& hosts) const;
  std::string who_raised(const ActiveCall& call);
  void blame_suspect(ActiveCall& call);
  void tell_failure(const ActiveCall& call, const Failure& failure);
  void end_unbuilt_meshes();
  void fail_calls_on(WorkerId worker);
  void note_cut_short(WorkerId worker, const Exit& exit);
  Failure death_of(WorkerId worker, const Exit& exit);
  std::vector<CallId> calls_on(WorkerId worker);
  std::vector<CallId> calls_ahead_of(const ActiveCall& call);
  std::string explain(const ActiveCall& call);
  std::string explain_ranks(const ActiveCall& call);

  Outbox* outbox_;
  std::vector<std::string> hosts_;
  Registry registry_;
  PendingCalls pending_;
  bool pending_changed_ = false;
  std::vector<CallId> ungated_;  // pushes that need a gate and have none yet
  std::map<CallId, Gate> gates_;
  std::set<WorkerId> draining_;  // stopped, but still due the calls that were held for them
  std::vector<std::pair<std::shared_ptr<const Route>, std::shared_ptr<const Failure>>> unbuilt_;
  std::unordered_map<CallId, ActiveCall> calls_;
  UnreadErrors unread_;
  bool is_closing_ = false;
  std::uint64_t submitted_ = 0;
  std::uint64_t dispatched_ = 0;
};

}  // namespace shoal::rpc
