#include "shoal/rpc/worker.h"

#include "bindings/bindings.h"
#include "shoal/wire/manifest.h"

namespace shoal::bindings {
namespace {

struct PyWorker : PyNode {
  [[nodiscard]] std::shared_ptr<rpc::Worker> worker() const {
    return std::static_pointer_cast<rpc::Worker>(node.get());
  }
};

// An exception can strike between any two lines of Python, so a call that it lets go of is answered here.
struct TakenWork {
  TakenWork(std::shared_ptr<rpc::Worker> its_worker, rpc::WorkItem its_work)
      : worker(std::move(its_worker)), work(std::move(its_work)) {}
  TakenWork(TakenWork&&) = default;
  ~TakenWork() {
    if (worker && work.kind == rpc::WorkItem::Kind::kStart) worker->abandon(task());
  }

  [[nodiscard]] rpc::Task& task() const { return *work.task; }

  std::shared_ptr<rpc::Worker> worker;
  rpc::WorkItem work;
};

using PyWorkItem = ProcessLocal<TakenWork>;

rpc::Invoke& invoke_of(const PyWorkItem& work) { return work->task().invoke; }

rpc::WorkItem wait_for_work(rpc::Worker& worker) {
  while (true) {
    if (auto work = worker.take_work()) return std::move(*work);
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
    without_gil([&] { worker.wait_for_work(Clock::now() + limits::kIdleSignalCheck); });
  }
}

using Arguments =
    std::pair<nb::typed<nb::tuple, nb::any, nb::ellipsis>, nb::typed<nb::dict, nb::str, nb::any>>;

// Payloads are taken, not read, so that their memory is free as soon as the method lets go of it.
Typed<Arguments> take_arguments(rpc::Task& task) {
  if (task.invoke.arguments.empty()) return nb::make_tuple(nb::tuple(), nb::dict());
  const Time began = Clock::now();
  nb::object arguments = load(std::exchange(task.invoke.arguments, {}), task.invoke.alone);
  task.unpacking += Clock::now() - began;
  return arguments;
}

using PyBlobs = std::vector<PyBlob>;

std::optional<std::tuple<PyBlobs, std::vector<PyBlobs>, PyBlobs>> take_extras(const PyWorkItem& self) {
  rpc::Invoke& invoke = invoke_of(self);
  if (invoke.pieces.empty() && invoke.inputs.empty()) return std::nullopt;
  const auto take = [](rpc::Blobs& blobs) { return transformed(std::exchange(blobs, {}), to_blob); };
  rpc::Blobs manifests = wire::open_manifests(invoke.inputs);
  return std::tuple(take(invoke.pieces), transformed(std::exchange(invoke.inputs, {}), take),
                    take(manifests));
}

// And so not a coroutine or a generator, which Python must see even where the result is dropped.
bool is_surely_data(nb::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyDict_CheckExact(object) || PyList_CheckExact(object) ||
         PyTuple_CheckExact(object) || PyUnicode_CheckExact(object) || PyLong_CheckExact(object) ||
         PyFloat_CheckExact(object) || PyBool_Check(object);
}

bool send_plain_result(rpc::Worker& worker, const rpc::Task& task, nb::handle value) {
  const Time began = value.is_none() ? Time{} : Clock::now();
  if (!task.invoke.answers && !is_surely_data(value)) return false;
  auto blob = dump_plain(worker.allocator(), task.invoke.answers ? value : nb::none());
  if (!value.is_none()) task.packing += Clock::now() - began;
  if (blob) worker.send_result(task, std::move(*blob));
  return blob.has_value();
}

bool is_simple(const rpc::WorkItem& work) {
  if (work.kind != rpc::WorkItem::Kind::kStart) return false;
  const rpc::Invoke& invoke = work.task->invoke;
  return invoke.kind == rpc::CallKind::kMethod && invoke.guest == 0 && invoke.pieces.empty() &&
         invoke.inputs.empty();
}

// A method's name as Python has it. Only an interned one is found in a class's cache of attributes.
class MethodName {
 public:
  nb::handle of(const std::string& text) {
    if (!name_ || text != text_) {
      name_ = nb::steal(PyUnicode_InternFromString(text.c_str()));
      if (!name_) throw nb::python_error();
      text_ = text;
    }
    return name_;
  }

 private:
  std::string text_;
  nb::object name_;
};

nb::object call_method(nb::handle actor, nb::handle name, rpc::Task& task) {
  const auto checked = [](PyObject* value) {
    if (value == nullptr) throw nb::python_error();
    return nb::steal(value);
  };
  // This makes no bound method.
  if (task.invoke.arguments.empty()) return checked(PyObject_CallMethodNoArgs(actor.ptr(), name.ptr()));
  const nb::object method = nb::getattr(actor, name);
  const nb::object arguments = take_arguments(task);
  return checked(PyObject_Call(method.ptr(), nb::object(arguments[0]).ptr(), nb::object(arguments[1]).ptr()));
}

// The hot path: runs simple calls with plain results, one after another, with none of Shoal's Python.
// Returns the first work that needs more, with its value or error if it was run here.
nb::tuple serve_simple_calls(const PyWorker& self, nb::handle actor) {
  const auto worker = self.worker();
  MethodName name;
  while (true) {
    PyWorkItem work({worker, wait_for_work(*worker)});
    if (!is_simple(work->work)) return nb::make_tuple(std::move(work), nb::none());
    try {
      const nb::object value = call_method(actor, name.of(invoke_of(work).method), work->task());
      if (!send_plain_result(*worker, work->task(), value)) {
        return nb::make_tuple(std::move(work), nb::make_tuple(value, nb::none()));
      }
    } catch (const nb::python_error& error) {
      return nb::make_tuple(std::move(work), nb::make_tuple(nb::none(), error.value()));
    } catch (const std::runtime_error& error) {
      const nb::object type = python_type_of(error);
      return nb::make_tuple(std::move(work), nb::make_tuple(nb::none(), type(error.what())));
    }
  }
}

void bind_work(nb::module_& module) {
  using Kind = rpc::WorkItem::Kind;
  nb::enum_<Kind>(module, "WorkKind")
      .value("start", Kind::kStart)
      .value("resume", Kind::kResume)
      .value("close", Kind::kClose)
      .value("stop", Kind::kStop);
  nb::class_<PyWorkItem>(module, "WorkItem", "One of the kind `stop` has only that.")
      .def_prop_ro("kind", [](const PyWorkItem& self) { return self->work.kind; })
      .def_prop_ro("items", [](const PyWorkItem& self) { return self->work.items; })
      .def_prop_ro("call", [](const PyWorkItem& self) { return invoke_of(self).call; })
      .def_prop_ro("call_kind", [](const PyWorkItem& self) { return invoke_of(self).kind; })
      .def_prop_ro("method", [](const PyWorkItem& self) { return invoke_of(self).method; })
      .def_prop_ro("guest", [](const PyWorkItem& self) { return invoke_of(self).guest; })
      .def_prop_ro("answers", [](const PyWorkItem& self) { return invoke_of(self).answers; })
      // Ranks that run a generator together must all stop at the same item.
      .def_prop_ro(
          "may_stop_early",
          [](const PyWorkItem& self) { return invoke_of(self).alone && self->task().closing.load(); })
      .def_prop_ro("is_given_up", [](const PyWorkItem& self) { return self->task().closing.load(); })
      .def("take_arguments", [](const PyWorkItem& self) { return take_arguments(self->task()); })
      .def("note_packing",
           [](const PyWorkItem& self, std::int64_t ns) { self->task().packing += Duration(ns); })
      .def("set_fetching", [](const PyWorkItem& self, bool fetches) { self->worker->set_fetching(fetches); })
      .def("take_extras", &take_extras,
           "This rank's pieces, the results of the calls that feed this one, and their manifests.")
      .def("send_result", [](const PyWorkItem& self,
                             const PyBlob& value) { self->worker->send_result(self->task(), value.get()); })
      .def("send_item", [](const PyWorkItem& self,
                           const PyBlob& item) { self->worker->send_item(self->task(), item.get()); })
      .def("send_error",
           [](const PyWorkItem& self, std::string summary, std::string traceback, const PyBlob& exception) {
             self->worker->send_error(self->task(), std::move(summary), std::move(traceback),
                                      exception.get());
           })
      .def("free_a_descriptor", [](const PyWorkItem& self) { self->worker->free_a_descriptor(); })
      .def(
          "note_async",
          [](const PyWorkItem& self) {
            const Time due = self->worker->note_async(self->task());
            return due == kNever ? std::nullopt : std::optional(seconds_in(due - Clock::now()));
          },
          "Returns the seconds after which the method is to be cancelled, if any.")
      .def("note_suspended", [](const PyWorkItem& self) { self->worker->note_suspended(self->task()); })
      .def("give_up", [](const PyWorkItem& self) { self->task().closing.store(true); })
      .def(
          "pass_on_cancel",
          [](const PyWorkItem& self, const PyCall& awaited) {
            const rpc::Task& task = self->task();
            if (task.closing.load() && task.invoke.kind == rpc::CallKind::kMethod &&
                awaited->node == self->worker)
              awaited->caller().cancel_if_made_by(*awaited->object, task.invoke.call, task.calls_before);
          },
          "If this call is being cancelled, and made that one.")
      .def("begin_step", [](const PyWorkItem& self) { self->worker->begin_step(self->work.task); })
      .def("end_step", [](const PyWorkItem& self) { self->worker->end_step(); });
}

}  // namespace

void bind_worker(nb::module_& module) {
  bind_work(module);
  nb::enum_<recorder::Phase>(module, "Phase")
      .value("constructing", recorder::Phase::kConstructing)
      .value("shutting_down", recorder::Phase::kShuttingDown)
      .value("exiting", recorder::Phase::kExiting);
  nb::class_<PyWorker, PyNode>(module, "Worker")
      .def("__init__",
           [](PyWorker* self, rpc::WorkerId id, rpc::WorkerId origin, std::uint64_t memory_limit,
              const std::vector<int>& fds) {
             new (self)
                 PyWorker{PyNode(rpc::Worker::inherit({.id = id, .origin = origin}, memory_limit, fds))};
           })
      .def("serve_simple_calls", &serve_simple_calls, "actor"_a.none(),
           nb::sig("def serve_simple_calls(self, actor: object) -> tuple[WorkItem, Outcome | None]"))
      .def("wait_for_work",
           [](const PyWorker& self) { return PyWorkItem({self.worker(), wait_for_work(*self.worker())}); })
      .def("take_work",
           [](const PyWorker& self) {
             auto work = self.worker()->take_work();
             return work ? std::optional(PyWorkItem({self.worker(), std::move(*work)})) : std::nullopt;
           })
      .def("enter", [](const PyWorker& self, recorder::Phase phase) { self.worker()->enter(phase); })
      .def(
          "allow_only",
          [](const PyWorker& self, const std::optional<std::vector<std::string>>& methods) {
            self.worker()->allow_only(methods ? std::optional(std::set(methods->begin(), methods->end()))
                                              : std::nullopt);
          },
          "methods"_a.none(), "Calls of the actor's other methods stay queued, and what follows goes on.")
      .def("note_shutdown_hook", [](const PyWorker& self) { self.worker()->note_shutdown_hook(); })
      .def("note_failed_hook", [](const PyWorker& self) { self.worker()->note_failed_hook(); })
      .def("set_at_breakpoint",
           [](const PyWorker& self, bool paused) { self.worker()->set_at_breakpoint(paused); })
      .def("defer_sigterm", [](const PyWorker& self) { self.worker()->defer_sigterm(); })
      .def("stack_file", [](const PyWorker& self) { return self.worker()->stack_file().get(); })
      .def("work_fd", [](const PyWorker& self) { return self.worker()->work_event().fd().get(); })
      .def("close", [](const PyWorker& self) { without_gil([worker = self.worker()] { worker->close(); }); });
}

}  // namespace shoal::bindings
