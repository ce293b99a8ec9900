#pragma once

#include <map>
#include <set>
#include <utility>

#include "shoal/recorder/recorder.h"
#include "shoal/rpc/inbox.h"

namespace shoal::rpc {

// The calls that a worker is at work on, which it records, and shows on its board with their earliest
// deadline. A stream is open only while it owes its reader items. One thread at a time.
class OpenCalls {
 public:
  explicit OpenCalls(recorder::Recorder& recorder) : recorder_(&recorder), board_(&recorder.board()) {}

  // Its task must live until it is closed.
  void open(const WorkItem& work, Time now);
  // Each item starts the deadline afresh.
  void note_item(CallId call, Time now);
  // The method will cancel itself at its deadline, and has limits::kCancelGrace more. Returns that deadline.
  Time soften_deadline(CallId call);
  void close(CallId call, recorder::Outcome outcome, Time now);
  // Of several open calls, the board shows this one.
  void focus(CallId call);
  // For what a call does not imply.
  void enter(recorder::Phase phase, Time now);
  void forget_deadlines();
  // Whether a push keeps the loop from running. Opening and closing one say so too.
  void set_pushing(bool is_pushing, Time now);

 private:
  struct Entry {
    const Task* task = nullptr;
    Time since{};
    Duration fetching{};  // for which its arguments alone held it up, just before that
    recorder::Event event{};
    std::size_t shown = 0;
    Time due = kNever;
    bool is_soft = false;  // then `due` includes its grace
    std::uint32_t items = 0;
  };

  struct Actor {
    std::uint32_t open_calls = 0;
    Time counted_until{};  // its time as busy
  };

  void begin_event(Entry& entry, bool is_first);
  void show(const Entry& entry);
  void set_due(Entry& entry, Time due);
  void show_deadline();
  void restart_clock(Entry& entry, Time now);

  recorder::Recorder* recorder_;
  recorder::Board* board_;
  recorder::Activity activity_;
  std::map<CallId, Entry> entries_;
  std::map<std::uint32_t, Actor> actors_;  // by guest
  std::set<std::pair<Time, CallId>> deadlines_;
  std::set<std::pair<Time, CallId>> soft_deadlines_;
  Time pushing_since_{};
  Time softness_ends_{};  // none of those is due before this
};

}  // namespace shoal::rpc
