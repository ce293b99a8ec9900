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
#include "shoal/sys/report.h"
#include "shoal/sys/shortage.h"

namespace shoal::bindings {
namespace {

std::atomic<int> stack_file = -1;

void on_stack_request(int signal) {
  const int interrupted = errno;
  const std::string_view gil = PyGILState_Check() != 0 ? recorder::kHoldsGil : recorder::kLacksGil;
  for (const std::string_view piece : {gil, std::string_view("\n")}) {
    if (::write(stack_file.load(), piece.data(), piece.size()) < 0) break;
  }
  PyErr_SetInterruptEx(signal);
  errno = interrupted;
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
  module.def("note_gil_on_stack_requests", [](int file) {
    stack_file.store(file);
    install(recorder::stack_signal(), on_stack_request, SA_RESTART);
  });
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
