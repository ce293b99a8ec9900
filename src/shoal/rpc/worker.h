#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shoal/rpc/inbox.h"
#include "shoal/rpc/node.h"
#include "shoal/rpc/open_calls.h"
#include "shoal/wire/link.h"

namespace shoal::rpc {

// A worker's side of a run: its queue, its replies, and its own calls. Thread-safe.
class Worker final : public Node {
 public:
  // Takes over the descriptors that the agent left this process. A fork server's workers have other numbers.
  static std::unique_ptr<Worker> inherit(Identity self, std::uint64_t memory_limit,
                                         const std::vector<int>& numbers = {});

  // `fds` are in the order of WorkerFd.
  Worker(Identity self, std::uint64_t memory_limit, std::vector<sys::Fd> fds);
  ~Worker() override;

  // From here on the call has started, and cannot be cancelled.
  std::optional<WorkItem> take_work();
  bool wait_for_work(Time deadline);
  // See Inbox.
  void allow_only(std::optional<std::set<std::string>> methods) {
    reactor().updated([&] { inbox_.allow_only(std::move(methods)); });
  }
  // For an event loop, which cannot wait here: readable while work may be due.
  const sys::Event& work_event();

  void send_result(const Task& task, Blob value);
  void send_error(const Task& task, std::string summary, std::string traceback, Blob exception);
  // Every rank says when it has made an item, though only one that answers sends it.
  void send_item(const Task& task, Blob item);

  // For a call that was taken and can no longer be run. Does nothing after its reply, or after the stop.
  void abandon(const Task& task);

  // For a method that has turned out to be async. Returns when it is to cancel itself, if ever.
  Time note_async(const Task& task);
  // At its first wait.
  void note_suspended(const Task& task);
  // Marks the stretch between two awaits of an async method, to name it if it blocks the loop.
  void begin_step(std::shared_ptr<Task> task);
  void end_step();

  void enter(recorder::Phase phase);
  void note_shutdown_hook() { recorder().board().has_shutdown_hook.store(true); }
  void note_failed_hook() { recorder().board().hook_has_raised.store(true); }
  // A stop at a breakpoint lifts the deadlines of the calls that are open.
  void set_at_breakpoint(bool paused);
  void set_fetching(bool fetches) { recorder().board().fetches_inputs.store(fetches); }
  // Leaves SIGTERM to the agent, which tells a preemption of the whole run from a kill of this worker.
  void defer_sigterm();
  // Closes one that was kept for this.
  void free_a_descriptor();
  [[nodiscard]] const sys::Fd& stack_file() const { return stack_file_; }

  // Prints the errors that nobody has read, and waits until the last replies have left.
  void close();

 private:
  Worker(Identity self, std::uint64_t memory_limit, std::vector<sys::Fd>& fds, wire::Bell drivers_bell);

  void read_links() override;
  bool settle() override;
  Time do_background_work(Time now) override;
  void send_up(ToSequencer message) override;
  CallId running() override { return running_; }
  bool has_unsent() override { return link_->has_unsent(); }
  void wait_until_sent();

  template <class Message>
  void on(Message& message);
  void reply(const Task& task, recorder::Outcome outcome, const ToSequencer& message, wire::Urgency urgency);

  WorkerId self_;
  std::shared_ptr<wire::Link> link_;
  wire::Frame frame_;
  sys::Fd stack_file_;
  sys::Fd spare_descriptor_;
  sys::Event agent_event_;
  Inbox inbox_;
  OpenCalls open_calls_;
  CallId running_ = 0;
  std::atomic<bool> stopping_ = false;
  std::optional<sys::Event> work_event_;
  bool work_event_raised_ = false;
  std::shared_ptr<Task> stepping_;
  Time step_began_;
};

}  // namespace shoal::rpc
