#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "shoal/base/ranges.h"
#include "shoal/rpc/call_index.h"

namespace shoal::rpc {

// A call from its submission until every rank has replied, which may be long after it has failed.
struct ActiveCall {
  // A call is suspect from a rank's error until the other ranks have been probed.
  enum class State : std::uint8_t { kSound, kSuspect, kFailed };

  // Why its ranks are asked to hold it. A recall is a pool's, to give it to another member.
  enum class Ballot : std::uint8_t { kNone, kRecall, kCancel, kCancelRunning };

  struct Rank : Target {
    bool done = false;
    bool blocks = true;  // until it is done, or an async method has reached its first wait
  };

  Submit submit{};
  std::vector<Rank> ranks{};  // empty while it is held, or waits in a pool or at a queue
  std::uint64_t place = 0;    // in the one order
  std::uint64_t number = 0;   // in the order of submission
  std::uint64_t root = 0;     // the number of the mesh's call that it is part of, or its own
  std::size_t listed_at = 0;  // among the CallTable's ordered calls
  std::size_t remaining = 0;
  Blobs results{};
  std::size_t votes_missing = 0;
  std::uint64_t tick = 0;        // at its submission
  WorkerId lost_rank = kDriver;  // of a pool's call: one that died before it started it
  Ballot ballot = Ballot::kNone;
  State state = State::kSound;
  bool started = false;     // as far as is known
  bool is_async = false;    // the same
  bool is_closing = false;  // a stream that was closed, or a method to cancel if it turns out to be async
  bool abandoned = false;
  bool forgiven = false;  // its failure does not fail the program

  [[nodiscard]] CallId id() const { return submit.call; }
  [[nodiscard]] WorkerId caller() const { return caller_of(submit.call); }
  [[nodiscard]] const Route& route() const { return *submit.route; }
  [[nodiscard]] CallKind kind() const { return submit.route->kind; }
  [[nodiscard]] std::string title() const { return call_title(submit.route->method, submit.call); }
  [[nodiscard]] bool is_held() const { return ranks.empty(); }
  [[nodiscard]] bool is_pools() const { return submit.route->is_for_one_member(); }
  [[nodiscard]] bool is_at_queue() const { return submit.route->queue != 0; }
  [[nodiscard]] bool is_ordered() const { return !is_pools() && !is_at_queue(); }
  [[nodiscard]] bool is_sound() const { return state == State::kSound; }
  [[nodiscard]] bool is_suspect() const { return state == State::kSuspect; }
  [[nodiscard]] bool has_failed() const { return state == State::kFailed; }
  // Sorts calls as workers take them. Held ones have no place yet, and come last.
  [[nodiscard]] auto order() const { return std::tuple(is_held(), place, id()); }
  // The workers that have it queued and have not replied.
  [[nodiscard]] auto missing() const {
    return ranks | std::views::filter(std::not_fn(&Rank::done)) | std::views::transform(&Rank::worker);
  }
  // Whether one of them has it, or may get it.
  [[nodiscard]] bool involves(const std::unordered_set<WorkerId>& workers) const;
};

// Some of a call's ranks, whose workers and call ranks both count up from these.
struct RankRow {
  CallId call = 0;
  WorkerId worker = 0;
  std::uint32_t call_rank = 0;
  std::uint32_t count = 0;
};

// Which calls a stop waits for: those made up to a moment, and those that they make in turn.
struct StopScope {
  std::uint64_t horizon = 0;  // what submitted() was at that moment
  std::unordered_set<WorkerId> workers{};
  std::uint32_t guest = 0;  // if not zero, only that actor's calls
};

// How a call ends that no worker runs.
struct Answer {
  CallId call = 0;
  Blobs results{};
  std::optional<Failure> failure{};
};

// A run's unfinished calls. The sequencer adds and removes them, and its parts look them up.
class CallTable {
 public:
  ActiveCall& add(Submit submit);
  void remove(CallId id);
  // For a call that has been given its ranks.
  void note_change(const ActiveCall& call);

  ActiveCall* find(CallId id) { return find_in(calls_, id); }
  [[nodiscard]] const ActiveCall* find(CallId id) const { return find_in(calls_, id); }
  ActiveCall& at(CallId id) { return calls_.at(id); }
  [[nodiscard]] const ActiveCall& at(CallId id) const { return calls_.at(id); }
  [[nodiscard]] auto all() const { return std::views::values(calls_); }
  // Without the calls of pools and queues, of which thousands may be open.
  [[nodiscard]] const std::vector<ActiveCall*>& ordered() const { return ordered_; }
  [[nodiscard]] std::uint64_t submitted() const { return submitted_; }

  template <class Predicate, class Key>
  [[nodiscard]] std::vector<CallId> select(const Predicate& is_selected, const Key& sorted_by) const {
    std::vector<CallId> ids;
    for (const ActiveCall& call : all()) {
      if (std::invoke(is_selected, call)) ids.push_back(call.id());
    }
    std::ranges::sort(ids, {}, [&](CallId id) { return std::invoke(sorted_by, at(id)); });
    return ids;
  }
  // Those that the worker has yet to finish, in the order in which it takes them.
  [[nodiscard]] std::vector<CallPart> calls_on(WorkerId worker) const;
  // The ordered calls that one of the route's workers has, or may get.
  [[nodiscard]] std::vector<const ActiveCall*> ordered_beside(const Route& route) const;
  // Oldest first.
  [[nodiscard]] std::vector<CallId> calls_of(WorkerId caller) const;

  // Neither it nor a call that it is part of has failed, was given up, or is a stream.
  [[nodiscard]] bool is_wanted(const ActiveCall& call) const;
  [[nodiscard]] bool is_awaited(CallId id, const StopScope& scope) const;
  // Oldest first.
  [[nodiscard]] std::vector<CallId> awaited(const StopScope& scope) const;

 private:
  // It is made when first needed, and dropped once it has doubled, so calls pay for it only around an exit.
  struct Lookup {
    CallIndex index{};
    std::size_t most = 0;
    std::vector<CallId> changed{};  // since the index was last read
  };

  CallIndex& index() const;

  std::unordered_map<CallId, ActiveCall> calls_;
  std::vector<ActiveCall*> ordered_;
  std::uint64_t submitted_ = 0;
  mutable std::optional<Lookup> lookup_;
};

}  // namespace shoal::rpc
