// Signal handlers that must work while the interpreter is stuck. Each then trips Python's own handler.
#include "shoal/recorder/signals.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "bindings/bindings.h"
#include "shoal/base/text.h"
#include "shoal/recorder/recorder.h"
#include "shoal/sys/fault_guard.h"
#include "shoal/sys/report.h"
#include "shoal/sys/shortage.h"

// What faulthandler writes a thread's stack with. Python exports it up to 3.12.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void _Py_DumpTraceback(int file, PyThreadState* thread);

namespace shoal::bindings {
namespace {

constexpr int kMostThreads = 100;

struct StackRequests {
  std::atomic<int> file = -1;
  std::atomic<void (*)(int)> faulthandler = nullptr;
  std::atomic_flag is_answering;
} stack_requests;

void append(std::string_view text) {
  [[maybe_unused]] const ssize_t written = ::write(stack_requests.file.load(), text.data(), text.size());
}

// Other threads run on, and free the frames and states that this reads. So it may lose a stack's end.
void write_stacks(int signal) {
  const int file = stack_requests.file.load();
  sys::FaultGuard guard;
  if (_Py_DumpTraceback == nullptr) {
    // Once it has been cut short it writes no more, and what it has written lacks the main thread.
    if (!guard.attempt([signal] { stack_requests.faulthandler.load()(signal); })) {
      [[maybe_unused]] const int emptied = ::ftruncate(file, 0);
    }
    return;
  }
  PyThreadState* const own = PyGILState_GetThisThreadState();
  if (own == nullptr) return;
  const auto write_stack = [&](PyThreadState* thread) {
    guard.attempt([&] { _Py_DumpTraceback(file, thread); });
    append("\n");
  };
  PyThreadState* thread = nullptr;
  bool is_listed = guard.attempt([&] { thread = PyInterpreterState_ThreadHead(own->interp); });
  for (int count = 0; is_listed && thread != nullptr && count < kMostThreads; ++count) {
    if (thread != own) write_stack(thread);
    is_listed = guard.attempt([&] { thread = PyThreadState_Next(thread); });
  }
  write_stack(own);
}

void on_stack_request(int signal) {
  if (stack_requests.is_answering.test_and_set()) return;
  const int interrupted = errno;
  write_stacks(signal);
  append(PyGILState_Check() != 0 ? recorder::kHoldsGil : recorder::kLacksGil);
  append("\n");
  PyErr_SetInterruptEx(signal);
  errno = interrupted;
  stack_requests.is_answering.clear();
}

// Passes only the driver's first SIGTERM on to Python, and ends it a grace period later. A fork inherits the
// handler but not the timer.
struct KillTimer {
  std::atomic<pid_t> owner = 0;
  std::atomic<bool> armed = false;
  timer_t timer{};
  itimerspec delay{};
} kill_timer;

void on_sigterm(int signal) {
  const int interrupted = errno;
  if (kill_timer.owner.load() != ::getpid()) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  } else if (!kill_timer.armed.exchange(true)) {
    ::timer_settime(kill_timer.timer, 0, &kill_timer.delay, nullptr);
    PyErr_SetInterruptEx(signal);
  }
  errno = interrupted;
}

void install(int signal, void (*handler)(int), int flags) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  sys::check(::sigaction(signal, &action, nullptr), "handle a signal");
}

// In place of faulthandler, which must have been registered for the signal.
void answer_stack_requests(int file) {
  struct sigaction registered{};
  sys::check(::sigaction(recorder::stack_signal(), nullptr, &registered), "read a signal's handler");
  stack_requests.file.store(file);
  stack_requests.faulthandler.store(registered.sa_handler);
  stack_requests.is_answering.clear();
  install(recorder::stack_signal(), on_stack_request, SA_RESTART);
}

void bound_sigterm(std::int64_t grace_ns) {
  if (kill_timer.owner.load() != ::getpid()) {
    sigevent kill{};
    kill.sigev_notify = SIGEV_SIGNAL;
    kill.sigev_signo = SIGKILL;
    sys::check(::timer_create(CLOCK_MONOTONIC, &kill, &kill_timer.timer), "make a timer");
    kill_timer.armed.store(false);
    kill_timer.owner.store(::getpid());
  }
  kill_timer.delay.it_value = {.tv_sec = grace_ns / std::nano::den, .tv_nsec = grace_ns % std::nano::den};
  install(SIGTERM, on_sigterm, 0);
}

// As signal.signal(), but the native handler and its flags stay.
void swap_handler(int signal, const nb::handle& handler) {
  struct sigaction native{};
  sys::check(::sigaction(signal, nullptr, &native), "read a signal's handler");
  nb::module_::import_("_signal").attr("signal")(signal, handler);
  ::sigaction(signal, &native, nullptr);
}

// Python's own exit hooks cannot change the status, short of skipping the rest of its clean-up.
void fail_at_exit(int status) {
  static int wanted = 0;
  if (std::exchange(wanted, status) != 0) return;
  ::on_exit(
      [](int given, void* /*argument*/) {
        // glibc goes on with the remaining handlers.
        if (given == 0) std::exit(wanted);  // NOLINT(concurrency-mt-unsafe): this thread is exiting already
      },
      nullptr);
}

}  // namespace

void bind_signals(nb::module_& module) {
  module.attr("STACK_SIGNAL") = recorder::stack_signal();
  module.attr("INTERRUPT_SIGNAL") = recorder::interrupt_signal();
  module.attr("RUNS_PYTHON") = std::string(recorder::kRunsPython);
  module.def("new_stack_file", [] { return recorder::Recorder::create_stack_file().release(); });
  module.def("answer_stack_requests", &answer_stack_requests);
  module.def("bound_sigterm", &bound_sigterm);
  module.def("got_sigterm", [] { return kill_timer.owner.load() == ::getpid() && kill_timer.armed.load(); });
  module.def("swap_handler", &swap_handler);
  module.def("fail_at_exit", &fail_at_exit, "In place of a status of 0.");
  module.def("shortage_behind",
             [](const std::string& text) { return sys::shortage_behind(text, ::getpid()); });
  module.def("report", [](const std::string& line) { sys::report(line); });
  module.def("printable", [](const nb::bytes& bytes) { return printable(to_string(bytes)); });
}

}  // namespace shoal::bindings
