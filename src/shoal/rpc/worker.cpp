#include "shoal/rpc/worker.h"

#include <unistd.h>

#include <csignal>

#include "shoal/base/text.h"
#include "shoal/rpc/agent_messages.h"
#include "shoal/sys/report.h"
#include "shoal/wire/shared_memory_link.h"

namespace shoal::rpc {
namespace {

// The driver's own threads come for their results. Another caller's need the driver to pass them on.
wire::Urgency urgency_of(const Task& task) {
  return caller_of(task.invoke.call) == kDriver ? wire::Urgency::kWhenAwaited : wire::Urgency::kNow;
}

struct SigtermRoute {
  std::atomic<pid_t> owner = 0;
  recorder::Board* board = nullptr;
  const sys::Event* agent = nullptr;
} sigterm_route;

void on_sigterm(int signal, siginfo_t* sent, void* /*context*/) {
  // A fork, such as a DataLoader's, is ended this way by its parent.
  if (sigterm_route.owner.load() != ::getpid()) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
    return;
  }
  const int interrupted = errno;
  sigterm_route.board->sigterm_from.store(sent->si_pid > 0 ? sent->si_pid : -1);
  sigterm_route.agent->raise();
  errno = interrupted;
}

}  // namespace

std::unique_ptr<Worker> Worker::inherit(Identity self, std::uint64_t memory_limit,
                                        const std::vector<int>& numbers) {
  std::vector<sys::Fd> fds;
  fds.reserve(static_cast<std::size_t>(WorkerFd::kCount));
  for (int index = 0; index < static_cast<int>(WorkerFd::kCount); ++index)
    fds.emplace_back(numbers.empty() ? sys::kFirstInheritedFd + index : numbers.at(fds.size()));
  return std::make_unique<Worker>(self, memory_limit, std::move(fds));
}

Worker::Worker(Identity self, std::uint64_t memory_limit, std::vector<sys::Fd> fds)
    : Worker(self, memory_limit, fds,
             {take(fds, WorkerFd::kDriverBellMemory), sys::Event(take(fds, WorkerFd::kDriverBellEvent))}) {}

Worker::Worker(Identity self, std::uint64_t memory_limit, std::vector<sys::Fd>& fds, wire::Bell drivers_bell)
    : Node(self, std::make_shared<memory::ArenaFile>(take(fds, WorkerFd::kArena)), memory_limit,
           wire::Bell(take(fds, WorkerFd::kBellMemory), sys::Event(take(fds, WorkerFd::kBellEvent)),
                      drivers_bell, self.id),
           take(fds, WorkerFd::kRecorder)),
      self_(self.id),
      link_(std::make_shared<wire::SharedMemoryLink>(take(fds, WorkerFd::kLink),
                                                     wire::SharedMemoryLink::End::kWorker, self.id,
                                                     std::move(drivers_bell), allocator().file())),
      stack_file_(take(fds, WorkerFd::kStacks)),
      spare_descriptor_(stack_file_.duplicate()),
      agent_event_(take(fds, WorkerFd::kAgentEvent)),
      open_calls_(recorder()) {
  recorder().board().pid.store(::getpid());
  open_calls_.enter(recorder::Phase::kWaiting, Clock::now());
  reactor().start();
}

Worker::~Worker() {
  sigterm_route.owner.store(0);
  reactor().stop();
}

void Worker::defer_sigterm() {
  struct sigaction action{};
  if (::sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  sigterm_route.board = &recorder().board();
  sigterm_route.agent = &agent_event_;
  sigterm_route.owner.store(::getpid());
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  ::sigaction(SIGTERM, &action, nullptr);
}

void Worker::free_a_descriptor() {
  reactor().locked([this] { spare_descriptor_ = {}; });
}

void Worker::enter(recorder::Phase phase) {
  if (phase >= recorder::Phase::kShuttingDown) stopping_.store(true);
  reactor().locked([&] { open_calls_.enter(phase, Clock::now()); });
}

void Worker::set_at_breakpoint(bool paused) {
  reactor().locked([this] { open_calls_.forget_deadlines(); });
  recorder().board().at_breakpoint.store(paused);
}

void Worker::close() {
  reactor().updated(
      [this] { caller().shut_down({.cause = Failure::Cause::kStopped, .text = "this worker was stopped"}); });
  wait_until_sent();
  sys::flush_stdio();
}

void Worker::wait_until_sent() {
  while (!reactor().wait_until([this] { return !link_->has_unsent(); }, kNever)) {
  }
}

template <class Message>
void Worker::on(Message& message) {
  if constexpr (std::is_same_v<Message, Hold>) {
    send_up(Vote{.call = message.call, .held = inbox_.hold(message.call)});
  } else if constexpr (std::is_same_v<Message, Drop>) {
    inbox_.drop(message.call);
  } else if constexpr (requires { inbox_.on(std::move(message)); }) {
    inbox_.on(std::move(message));
  } else {
    caller().on(std::move(message));
  }
}

void Worker::read_links() {
  try {
    while (link_->receive(frame_)) {
      auto message = wire::decode<FromSequencer>(frame_);
      std::visit([this](auto& alternative) { on(alternative); }, message);
    }
  } catch (const Error& error) {
    // Without the driver there is nothing left to do, and nobody to raise this to.
    log(concat("this worker lost its link to the driver: ", error.what()));
    std::_Exit(1);
  }
}

bool Worker::settle() {
  recorder().board().lacks_arguments.store(inbox_.waits_for_arguments(), std::memory_order_relaxed);
  if (work_event_ && work_event_raised_ != inbox_.has_work()) {
    work_event_raised_ = !work_event_raised_;
    if (work_event_raised_) {
      work_event_->raise();
    } else {
      work_event_->clear();
    }
  }
  // An event loop that has work waiting comes back by itself.
  return work_event_ && !work_event_raised_;
}

const sys::Event& Worker::work_event() {
  const sys::Event* event =
      reactor().locked([&] { return work_event_ ? &*work_event_ : &work_event_.emplace(); });
  reactor().wake_background();
  return *event;
}

std::optional<WorkItem> Worker::take_work() {
  std::optional<WorkItem> work;
  reactor().locked([&] {
    // The link is read only when the queue runs dry, so that a stream of calls is taken in batches.
    const auto next = [this] {
      if (!inbox_.has_work()) reactor().read_news();
      return inbox_.take_work();
    };
    for (work = next(); work && work->kind == WorkItem::Kind::kMark; work = next())
      send_up(Mark{work->marked_for});
    if (!work) return;
    if (work->kind == WorkItem::Kind::kStop) {
      stopping_.store(true);
      return;
    }
    const Invoke& invoke = work->task->invoke;
    running_ = invoke.call;
    if (work->task->answered.load(std::memory_order_acquire)) return;  // a stream resumed after its end
    open_calls_.open(*work, Clock::now());
    if (work->kind == WorkItem::Kind::kStart) {
      work->task->calls_before = caller().last_call();
      if (invoke.is_pools)
        link_->send(wire::encode(ToSequencer(Started{invoke.call})), wire::Urgency::kNever);
    }
    // The agent finds a longer deadline in time during its housekeeping.
    if (invoke.deadline_ns > 0 && Duration(invoke.deadline_ns) < limits::kHousekeeping) agent_event_.raise();
  });
  // If this worker died with that word unsent, its pool would run the call again.
  if (work && work->task && work->task->invoke.is_pools && link_->has_unsent()) wait_until_sent();
  return work;
}

Time Worker::note_async(const Task& task) {
  const Invoke& invoke = task.invoke;
  if (invoke.kind == CallKind::kPush)
    reactor().locked([this] { open_calls_.set_pushing(false, Clock::now()); });
  if (!invoke.is_pools) return kNever;
  link_->send(wire::encode(ToSequencer(Started{.call = invoke.call, .is_async = true})),
              wire::Urgency::kNever);
  if (invoke.deadline_ns == 0 || invoke.kind != CallKind::kMethod) return kNever;
  return reactor().locked([&] { return open_calls_.soften_deadline(invoke.call); });
}

void Worker::note_suspended(const Task& task) {
  const Invoke& invoke = task.invoke;
  link_->send(wire::encode(ToSequencer(Suspended{.call = invoke.call, .call_rank = invoke.call_rank})),
              invoke.holds_up_pool ? wire::Urgency::kWhenAwaited : wire::Urgency::kNever);
}

bool Worker::wait_for_work(Time deadline) {
  return reactor().wait_until([this] { return inbox_.has_work(); }, deadline);
}

void Worker::send_up(ToSequencer message) { link_->send(wire::encode(message), wire::Urgency::kNow); }

void Worker::reply(const Task& task, recorder::Outcome outcome, const ToSequencer& message,
                   wire::Urgency urgency) {
  const Invoke& invoke = task.invoke;
  task.answered.store(true, std::memory_order_release);
  // The board first, so that whoever has the result never sees the call as running.
  reactor().locked([&] {
    open_calls_.close(invoke.call, outcome, Clock::now());
    if (caller_of(invoke.call) == self_) caller().ran_here(invoke.call);
    if (running_ == invoke.call) running_ = 0;
    inbox_.finish(invoke.call);
  });
  link_->send(wire::encode(message), urgency);
}

void Worker::send_result(const Task& task, Blob value) {
  // A large result may have no reader left, and should not hold its memory until the driver next looks.
  const wire::Urgency urgency = value.lease() ? wire::Urgency::kNow : urgency_of(task);
  reply(task, recorder::Outcome::kReturned,
        Returned{.call = task.invoke.call, .call_rank = task.invoke.call_rank, .value = std::move(value)},
        urgency);
}

void Worker::send_error(const Task& task, std::string summary, std::string traceback, Blob exception) {
  reply(task, recorder::Outcome::kRaised,
        Raised{.call = task.invoke.call,
               .call_rank = task.invoke.call_rank,
               .summary = std::move(summary),
               .traceback = std::move(traceback),
               .exception = std::move(exception)},
        wire::Urgency::kNow);
}

void Worker::send_item(const Task& task, Blob item) {
  reactor().locked([&] { open_calls_.note_item(task.invoke.call, Clock::now()); });
  if (!task.invoke.answers) return;
  link_->send(wire::encode(ToSequencer(Yielded{.call = task.invoke.call, .item = std::move(item)})),
              urgency_of(task));
}

void Worker::abandon(const Task& task) {
  if (task.answered.load(std::memory_order_acquire) || stopping_.load()) return;
  const char* why =
      "the worker was interrupted while handling this call, probably by a signal handler that raised";
  send_error(task, why, why, {});
}

void Worker::begin_step(std::shared_ptr<Task> task) {
  reactor().locked([&] {
    running_ = task->invoke.call;
    open_calls_.focus(running_);
    stepping_ = std::move(task);
    step_began_ = Clock::now();
  });
}

void Worker::end_step() {
  reactor().locked([this] {
    running_ = 0;
    stepping_.reset();
  });
}

Time Worker::do_background_work(Time now) {
  if (stepping_ && now - step_began_ >= limits::kBlockedLoopWarning) {
    sys::report(concat("async method ", stepping_->invoke.method, "() has blocked the event loop for ",
                       whole_seconds(now - step_began_),
                       " s, so no other call can run. Move blocking work to asyncio.to_thread()."));
    stepping_.reset();
  }
  const Time next_trim = allocator().trim_if_due(now);
  return work_event_ ? now + limits::kHousekeeping : next_trim;
}

}  // namespace shoal::rpc
