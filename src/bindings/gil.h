#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "shoal/base/clock.h"
#include "shoal/base/limits.h"
#include "shoal/base/noncopyable.h"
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
auto without_gil(const Work& work) {
  struct Released : NonCopyable {
    ~Released() {
      or_sleep_at_exit([this] { PyEval_RestoreThread(thread); });
    }
    PyThreadState* thread = PyEval_SaveThread();
  } const released;
  return work();
}

// Giving up the GIL for a small copy could cost a whole switch interval to get it back.
template <class Work>
auto copy_bytes(std::size_t size, const Work& work) {
  return size < 256 * limits::kKiB ? work() : without_gil(work);
}

inline Time deadline_in(std::optional<double> seconds) {
  constexpr double kAsGoodAsNever = 1e9;
  if (!seconds || *seconds > kAsGoodAsNever) return kNever;
  return *seconds > 0 ? Clock::now() + duration_of(*seconds) : Time::min();
}

// Repeats one of the core's waits until it succeeds or the deadline passes, running signal handlers between.
template <class Wait>
bool wait_interruptibly(const Wait& wait, Time deadline) {
  if (wait(Time::min())) return true;
  for (Time now = Clock::now(); now < deadline; now = Clock::now()) {
    if (PyErr_CheckSignals() < 0) throw nanobind::python_error();
    if (without_gil([&] { return wait(std::min(deadline, now + limits::kSignalCheck)); })) return true;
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
