#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <optional>

#include "shoal/base/clock.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::bindings {

// For a C call that may take the GIL. At exit, Python ends a daemon thread by unwinding it from there, which
// would run destructors without the GIL; so it is left asleep instead, as Python 3.14 does.
template <class Call>
auto or_sleep_at_exit(const Call& call) {
  try {
    return call();
  } catch (...) {
    while (true) ::pause();
  }
}

template <class Work>
void without_gil(const Work& work) {
  std::exception_ptr thrown;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    thrown = std::current_exception();
  }
  or_sleep_at_exit([thread] { PyEval_RestoreThread(thread); });
  if (thrown) std::rethrow_exception(thrown);
}

// Giving up the GIL for a small copy could cost a whole switch interval to get it back.
template <class Work>
void copy_bytes(std::size_t size, const Work& work) {
  if (size < 256 * limits::kKiB) {
    work();
  } else {
    without_gil(work);
  }
}

inline Time deadline_in(std::optional<double> seconds) {
  constexpr double kAsGoodAsNever = 1e9;
  if (!seconds || *seconds > kAsGoodAsNever) return kNever;
  return *seconds > 0
             ? Clock::now() + std::chrono::duration_cast<Duration>(std::chrono::duration<double>(*seconds))
             : Time::min();
}

// Repeats one of the core's waits until it succeeds or the deadline passes, running signal handlers between.
template <class Wait>
bool wait_interruptibly(const Wait& wait, Time deadline, Duration slice = limits::kSignalCheck) {
  if (wait(Time::min())) return true;
  for (Time now = Clock::now(); now < deadline; now = Clock::now()) {
    if (PyErr_CheckSignals() < 0) throw nanobind::python_error();
    bool done = false;
    without_gil([&] { done = wait(std::min(deadline, now + slice)); });
    if (done) return true;
  }
  return false;
}

// For a wait that the user did not ask for.
template <class Wait>
void wait_aloud(const Wait& wait, std::string_view what_for) {
  if (wait_interruptibly(wait, Clock::now() + limits::kQuietWait)) return;
  sys::report(concat("still waiting for ", what_for));
  wait_interruptibly(wait, kNever);
}

}  // namespace shoal::bindings
