#include "bindings/bindings.h"
#include "shoal/base/error.h"
#include "shoal/transfer/rendezvous.h"

namespace shoal::bindings {
namespace {

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadInput& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const transfer::PeerFailure& error) {
    const nb::object type =
        nb::module_::import_("shoal.weights._errors").attr(error.refused() ? "Refused" : "PeerFailed");
    PyErr_SetString(type.ptr(), error.what());
  } catch (const Error& error) {
    PyErr_SetString(python_type_of(error).ptr(), error.what());
  }
}

}  // namespace

nb::object python_type_of(const std::runtime_error& error) {
  const bool is_lost = dynamic_cast<const HostLost*>(&error) != nullptr;
  return nb::module_::import_("shoal._errors").attr(is_lost ? "HostLost" : "Error");
}

}  // namespace shoal::bindings

NB_MODULE(_core, module) {  // NOLINT: the macro's own code
  namespace bindings = shoal::bindings;
  // Daemon threads and forked children end with objects alive, by design.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(bindings::translate);
  bindings::bind_rows(module);
  bindings::bind_payloads(module);
  bindings::bind_calls(module);
  bindings::bind_driver(module);
  bindings::bind_worker(module);
  bindings::bind_fork(module);
  bindings::bind_signals(module);
  bindings::bind_machine(module);
  bindings::bind_links(module);
  bindings::bind_weights(module);
  bindings::bind_diagnosis(module);
}
