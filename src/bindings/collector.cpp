#include "bindings/collector.h"

namespace shoal::bindings {
namespace {

constexpr long kPausedThreshold = 9'999'991;  // a number that nobody else would choose

// Looked up once and never released.
nb::handle get_threshold;
nb::handle set_threshold;

long users_threshold = 0;

long threshold() { return nb::cast<long>(get_threshold()[0]); }

void resume() {
  if (users_threshold > 0 && threshold() == kPausedThreshold) set_threshold(users_threshold);
}

}  // namespace

CollectorPause::CollectorPause(bool is_worth_it) {
  const long found = is_worth_it ? threshold() : 0;
  if (found <= 0 || found >= kPausedThreshold) return;
  users_threshold = found;
  set_threshold(kPausedThreshold);
  is_first_ = true;
}

CollectorPause::~CollectorPause() {
  if (!is_first_) return;
  const nb::error_scope keeps_an_error_that_is_set;
  try {
    resume();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("restoring the garbage collector's threshold");
  }
}

void bind_collector(nb::module_& module) {
  const nb::module_ gc = nb::module_::import_("gc");
  get_threshold = nb::getattr(gc, "get_threshold").release();
  set_threshold = nb::getattr(gc, "set_threshold").release();
  // A child lacks the thread that would have ended the pause.
  nb::module_::import_("os").attr("register_at_fork")("after_in_child"_a = nb::cpp_function(&resume));

  module.def(
      "without_collecting",
      [](const nb::typed<nb::callable, nb::any()>& work) -> Any {
        const CollectorPause pause;
        auto value = nb::steal(or_sleep_at_exit([&] { return PyObject_CallNoArgs(work.ptr()); }));
        if (!value) throw nb::python_error();
        return value;
      },
      "work"_a, "Calls it with garbage collection put off.");
}

}  // namespace shoal::bindings
