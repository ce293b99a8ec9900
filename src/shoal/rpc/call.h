#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/rpc/messages.h"
#include "shoal/sys/fd.h"

namespace shoal::rpc {

// A failure as its caller holds it. Calls that failed for one reason share one, and if nobody has read it
// when the last of them goes, it is printed.
class Report : NonCopyable {
 public:
  Report(CallId call, Failure failure);
  ~Report() { print_if_unread(); }

  Failure failure();
  // Whether the user has read it, or said that it does not matter.
  [[nodiscard]] bool is_handled() const { return handled_.load(); }
  void set_text(std::string text);
  void print_if_unread();
  [[nodiscard]] Failure::Cause cause() const { return failure_.cause; }

 private:
  friend class Caller;

  CallId call_;  // the first that it failed
  std::mutex text_mutex_;
  Failure failure_;
  std::atomic<bool> seen_;
  std::atomic<bool> handled_ = false;
};

// Collects the tokens of watched calls as they become ready, for an event loop or as_completed().
// Thread-safe.
class Watcher {
 public:
  void notify(std::uint64_t token);
  std::vector<std::uint64_t> take_ready();
  // Readable while there are tokens to take.
  [[nodiscard]] const sys::Event& event() const { return event_; }

 private:
  sys::Event event_;
  std::mutex mutex_;
  std::vector<std::uint64_t> ready_;
};

// A call as its caller sees it. Its results are freed with it.
class Call {
 public:
  [[nodiscard]] CallId id() const { return id_; }
  // Once this is true, results() and report() never change and any thread may use them.
  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  [[nodiscard]] const Blobs& results() const { return results_; }
  // Null unless it failed.
  [[nodiscard]] const std::shared_ptr<Report>& report() const { return report_; }
  // Of one that has failed: false if it is sure that no rank began it.
  [[nodiscard]] bool started() const { return started_; }

 private:
  friend class Caller;

  // What has become of a take's items.
  enum class Loan : std::uint8_t { kNone, kOpen, kFed, kKept, kGivenBack };

  struct Watch {
    std::shared_ptr<Watcher> watcher;
    std::uint64_t token;
  };

  struct Items {
    std::deque<Blob> items;
    std::size_t taken = 0;
    bool closed = false;
  };

  CallId id_ = 0;
  std::shared_ptr<const Route> route_;  // null for a question to the sequencer
  std::atomic<bool> done_ = false;
  Blobs results_;
  std::shared_ptr<Report> report_;
  bool started_ = false;

  // The rest is under the reactor's lock.
  CallId parent_ = 0;
  std::size_t weight_ = 0;
  Loan loan_ = Loan::kNone;
  std::size_t users_ = 1;  // of a take: its future, and the calls that it has yet to feed
  bool cancelling_ = false;
  bool is_hushed_ = false;
  bool needs_own_worker_ = false;
  std::vector<std::shared_ptr<Call>> inputs_;  // until they are fed
  std::vector<CallId> pushes_ahead_;           // which the sequencer holds it behind; known in workers only
  std::size_t inputs_missing_ = 0;
  std::vector<CallId> dependents_;
  std::vector<Watch> watches_;
  std::unique_ptr<Items> stream_;
};

}  // namespace shoal::rpc
