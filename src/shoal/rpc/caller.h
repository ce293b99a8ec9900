#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/recorder/recorder.h"
#include "shoal/rpc/call.h"
#include "shoal/rpc/reactor.h"

namespace shoal::rpc {

struct Identity {
  WorkerId id = kDriver;
  WorkerId origin = kDriver;  // the first worker in its place, by whose id meshes know it
};

struct Request {
  std::shared_ptr<const Route> route;
  Blob arguments{};
  std::vector<Blobs> pieces{};
  std::vector<std::shared_ptr<Call>> inputs{};
  Duration packing{};  // how long these took to make
  std::string key{};
  std::uint32_t count = 0;
};

struct Span {
  recorder::Event event{};
  std::size_t shown = 0;
};

// The calling side of a process, the same in the driver and in a worker: unfinished calls, the results
// that feed them, and the credit that bounds them. Waits return false at the deadline or after a signal.
class Caller {
 public:
  // The way to the sequencer. Called under the reactor's lock.
  class Uplink : public Interface {
   public:
    virtual void send_up(ToSequencer message) = 0;
    // How many frames must still arrive before the call can finish well.
    virtual std::size_t frames_due(CallId /*call*/) { return 1; }
    // The call that this process is running.
    virtual CallId running() { return 0; }
    // True while the sequencer would miss some of what was sent, if this process died.
    virtual bool has_unsent() { return false; }
  };

  // While it lives, the process's board shows that its main thread is blocked on the call, or with none, on
  // any of several.
  class Blocked : NonCopyable {
   public:
    Blocked(Caller& caller, const Call* call);
    ~Blocked();

   private:
    Caller* caller_ = nullptr;  // null on any other thread
    const Call* call_;
    CallId before_ = 0;
    Time since_{};  // zero inside another wait
  };

  Caller(Identity self, Reactor& reactor, Uplink& uplink, recorder::Recorder& recorder);

  // Takes the request, unless unfinished calls hold too much already: then it returns null.
  std::shared_ptr<Call> try_submit(Request& request);
  bool wait_for_room(const Request& request, Time deadline);

  std::shared_ptr<Call> find_mesh(std::string name);
  std::shared_ptr<Call> find_channel(std::string channel);
  std::shared_ptr<Call> count(Count::What what, std::uint32_t of);
  // Asks who has not finished the call, and what they are doing.
  std::shared_ptr<Call> explain(const Call& call);

  bool wait(const Call& call, Time deadline);
  // True if the call cannot finish until this worker has run it, or a call that it waits for.
  bool needs_own_worker(const Call& call);
  // Notifies the watcher, once, when the call is done or has an item.
  void watch(Call& call, std::shared_ptr<Watcher> watcher, std::uint64_t token);

  // Whoever calls this shows the failure to the user.
  Failure read(Report& report);
  // A stop will not wait for the call. If it is forgiven too, its failure is printed and no more.
  void abandon(const Call& call, bool forgives);
  // For a call that raises only to cancel those that it feeds.
  void hush(Call& call);
  // For a message that has no answer.
  void tell(ToSequencer message);

  // A take's items are about to be used. False if it was cancelled, and they are back in their queue.
  bool keep_items(Call& take);
  // Its future is gone. Unless it has yet to feed a call, items that were not kept go back.
  void let_go(Call& take);

  void begin_cancel(Call& call, bool running);
  // For a call that a cancelled method was waiting for, if that made it: it is the `parent`, or there is none
  // and the call came `after` its start.
  void cancel_if_made_by(Call& call, CallId parent, CallId after);
  [[nodiscard]] bool was_cancelled(const Call& call);
  // After this, the call has either failed as cancelled or will not.
  bool wait_for_cancel(const Call& call, Time deadline);

  // Waits until take_item() has something to give or the stream has ended.
  bool wait_for_item(const Call& call, Time deadline);
  std::optional<Blob> take_item(Call& call);
  void close_stream(Call& call);

  // The user's own stretch of time. With no parent, it is part of the call that is running.
  Span begin_span(std::string_view name, std::uint32_t guest, std::uint64_t parent);
  void end_span(Span span, bool raised);

  // The rest is for the reactor's owner, under its lock.

  void on(Finished message);
  void on(Failed message);
  void on(FailedAlike message);
  void on(Yielded message);
  void on(CancelRefused message);
  void ran_here(CallId id);
  [[nodiscard]] CallId last_call() const { return last_call_; }
  // Fails what is unfinished and all that comes later, and prints the errors that nobody has read.
  void shut_down(const Failure& reason);
  // Null if this process can no longer read it.
  [[nodiscard]] std::shared_ptr<Report> held_report(CallId call, WorkerId ends_worker) const;
  // True while a result sets off more than the end of a wait.
  [[nodiscard]] bool eager() const { return unfed_ > 0 || watches_ > 0; }

 private:
  using CallPtr = std::shared_ptr<Call>;
  using Failing = std::vector<std::pair<CallId, std::shared_ptr<Report>>>;

  CallPtr open_call();
  Call* unfinished(CallId id);
  template <class Question>
  CallPtr ask(Question question);
  [[nodiscard]] bool has_room(std::size_t weight) const;
  std::size_t& queued_bytes(std::size_t weight);
  void start(const CallPtr& call, Request& request);
  void finish(CallId id, Blobs results, std::shared_ptr<Report> report);
  void let_go_of_inputs(Call& call, Failing& failing);
  void pass_on(Call& call, Failing& failing);
  // Null if the inputs, as far as they have come, let the call go ahead.
  std::shared_ptr<Report> refusal_of(const Call& call, const std::vector<CallPtr>& inputs);
  void note_what_holds_up(Call& call, const Route& route);
  static void keep_quiet(const Call& call);
  void feed(Call& call);
  std::vector<Blobs> hand_over(const std::vector<CallPtr>& inputs, CallId to);
  void drop_user(Call& take);
  // False if they were kept. It leaves the call unfinished.
  bool give_back(Call& take);
  void send_cancel(Call& call, bool running);
  void send_abandon(const Call& call, bool forgives);
  static bool has_news(const Call& call);
  void notify_watchers(Call& call);
  std::shared_ptr<Report> report_of(CallId call, Failure failure);

  WorkerId origin_;
  std::thread::id main_thread_ = std::this_thread::get_id();
  Reactor* reactor_;
  Uplink* uplink_;
  recorder::Recorder* recorder_;
  CallId last_call_;
  std::atomic<std::size_t> submits_ = 0;
  std::uint64_t last_span_ = recorder::kSpanBit;
  recorder::Waits waits_;  // the main thread's
  std::unordered_map<CallId, CallPtr> unfinished_;
  std::unordered_map<WorkerId, CallId> last_push_to_;
  std::size_t queued_small_ = 0;
  std::size_t queued_large_ = 0;
  std::size_t unfed_ = 0;
  std::size_t watches_ = 0;
  std::unordered_map<WorkerId, std::weak_ptr<Report>> worker_reports_;
  std::map<CallId, std::weak_ptr<Report>> reports_;
  std::size_t reports_to_sweep_at_ = 0;
  std::shared_ptr<Report> shutdown_;
  std::shared_ptr<Report> cancelled_take_ = std::make_shared<Report>(
      0, Failure{.cause = Failure::Cause::kCancelled,
                 .text = "the take was cancelled, and its items are still in their queue"});
};

}  // namespace shoal::rpc
