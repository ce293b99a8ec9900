#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "shoal/base/clock.h"
#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// A call as the worker that runs it sees it.
struct Task {
  enum class State : std::uint8_t { kQueued, kHeld, kDropped, kStarted };

  Invoke invoke;
  State state = State::kQueued;
  // The stream was closed or the method cancelled, though that work item may still be queued. Or the push has
  // failed elsewhere.
  std::atomic<bool> closing = false;
  mutable std::atomic<bool> answered = false;
  std::atomic<std::uint32_t> on_their_way = 0;  // arguments, from another host
  CallId calls_before = 0;                      // the worker's last, when it started this one
  Time sent_for{};                              // when those were
  std::atomic<Time> arrived{};
  // Since its last event. The thread that runs it adds to them.
  mutable Duration unpacking{};
  mutable Duration packing{};
};

// One thing for a worker to do.
struct WorkItem {
  enum class Kind : std::uint8_t { kStart, kResume, kClose, kStop, kMark };

  Kind kind = Kind::kStart;
  std::shared_ptr<Task> task{};
  std::uint32_t items = 0;  // how many more a stream may make
  CallId marked_for = 0;
};

// A worker's queue. Nothing overtakes but the cancel of a running method, and whatever follows a deferred
// call: a call that is held, or lacks its arguments or inputs, keeps its place. One thread at a time.
class Inbox {
 public:
  void on(Invoke message);
  void on(Feed message);
  void on(Resume message);
  void on(Release message);
  void on(Stop message);
  void on(Mark message);
  // True if the call had not started, and now will not until it is released.
  bool hold(CallId call);
  void drop(CallId call);
  // Of the worker's own actor, only these methods may start. The others are deferred until a later list has
  // them, or there is none.
  void allow_only(std::optional<std::set<std::string>> methods);

  [[nodiscard]] bool has_work() const;
  [[nodiscard]] bool waits_for_arguments() const;
  std::optional<WorkItem> take_work();
  void finish(CallId call);

 private:
  std::shared_ptr<Task> find(CallId call);
  [[nodiscard]] bool must_defer(const Task& task) const;
  void skip_to_work();

  std::deque<WorkItem> items_;
  std::vector<WorkItem> deferred_;
  std::optional<std::set<std::string>> allowed_;
  std::unordered_map<CallId, std::shared_ptr<Task>> tasks_;
};

}  // namespace shoal::rpc
