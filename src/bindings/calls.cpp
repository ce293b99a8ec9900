// Making calls and waiting for them, in the driver and in workers.

#include <cstdlib>

#include "bindings/bindings.h"
#include "bindings/collector.h"
#include "bindings/small_unpickler.h"
#include "shoal/base/error.h"
#include "shoal/memory/fetch.h"
#include "shoal/sys/poller.h"

namespace shoal::bindings {
namespace {

struct KeyedRoute : OnNode<const rpc::Route> {
  std::string key{};
};

using PyRoute = ProcessLocal<KeyedRoute>;
using PyWatcher = ProcessLocal<std::shared_ptr<rpc::Watcher>>;

rpc::Failure read(const PyReport& report) { return report->caller().read(*report->object); }

PyCall submit(const OnNode<const rpc::Route>& route, rpc::Request request) {
  while (true) {
    if (auto call = route.caller().try_submit(request))
      return PyCall({.node = route.node, .object = std::move(call)});
    wait_aloud([&](Time until) { return route.caller().wait_for_room(request, until); },
               concat("room to send ", route.object->method,
                      "(): this process's unfinished calls hold all it may queue"));
  }
}

std::optional<PyCall> submit_plain(const PyRoute& self,
                                   const nb::typed<nb::tuple, nb::any, nb::ellipsis>& args,
                                   const nb::typed<nb::dict, nb::str, nb::any>& kwargs) {
  const auto& route = self.get();
  rpc::Request request{.route = route.object, .key = self->key};
  if (args.size() + kwargs.size() > 0) {
    const Time began = Clock::now();
    auto arguments = dump_plain(route.node->allocator(), nb::make_tuple(args, kwargs));
    if (!arguments) return std::nullopt;
    request.arguments = std::move(*arguments);
    request.packing = Clock::now() - began;
  }
  return submit(route, std::move(request));
}

PyCall submit_packed(const PyRoute& self, const PyBlob& arguments,
                     const std::vector<std::vector<const PyBlob*>>& pieces,
                     const std::vector<const PyCall*>& inputs, std::int64_t packing_ns) {
  const auto& route = self.get();
  rpc::Request request{
      .route = route.object, .arguments = arguments.get(), .packing = Duration(packing_ns), .key = route.key};
  for (const auto& of_rank : pieces) request.pieces.push_back(transformed(of_rank, &PyBlob::get));
  for (const PyCall* input : inputs) {
    if (input->get().node != route.node) throw BadInput("a future cannot feed a call on another cluster");
    request.inputs.push_back(input->get().object);
  }
  return submit(route, std::move(request));
}

PyCall put(const PyRoute& self, const PyBlob& item, std::int64_t packing_ns) {
  const auto& route = self.get();
  return submit(route, {.route = route.object,
                        .arguments = route.node->allocator().share(item.get()),
                        .packing = Duration(packing_ns)});
}

void refuse_waiting_on_self(const PyCall& self) {
  const auto& call = self.get();
  if (!call.object->done() && call.caller().needs_own_worker(*call.object) && ::gettid() == ::getpid()) {
    throw Error(concat("this worker is waiting for ", rpc::call_name(call.object->id()),
                       ", which it must run itself, and it runs one plain method at a time. Call the method "
                       "directly, or await the future in an async method."));
  }
}

bool wait(const PyCall& self, std::optional<double> timeout) {
  const auto& call = self.get();
  if (call.object->done()) return true;
  const Time deadline = deadline_in(timeout);
  if (deadline != Time::min()) refuse_waiting_on_self(self);
  const rpc::Caller::Blocked blocked(call.caller(), call.object.get());
  try {
    return wait_interruptibly([&](Time until) { return call.caller().wait(*call.object, until); }, deadline);
  } catch (const nb::python_error&) {
    call.caller().abandon(*call.object, false);
    throw;
  }
}

bool is_immutable(nb::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
         PyUnicode_CheckExact(object);
}

nb::list load_all(const rpc::Blobs& results) {
  const CollectorPause pause(results.size() > limits::kManyResults);
  SmallUnpickler small;
  // Loading may run the user's code, which could come upon a list with gaps.
  const nb::object none = nb::steal(PyList_New(1));
  if (!none) throw nb::python_error();
  PyList_SET_ITEM(none.ptr(), 0, Py_NewRef(Py_None));
  auto values = nb::steal<nb::list>(PySequence_Repeat(none.ptr(), std::ssize(results)));
  if (!values) throw nb::python_error();
  std::string_view shared_bytes;  // of the last value, if ranks that agree can all be given that object
  nb::handle last;
  for (Py_ssize_t index = 0; index < std::ssize(results); ++index) {
    const memory::Blob& result = results[static_cast<std::size_t>(index)];
    if (result.empty()) continue;
    const std::string_view bytes = result.heap_bytes();
    const bool is_same =
        !bytes.empty() && bytes.data() == shared_bytes.data() && bytes.size() == shared_bytes.size();
    nb::object value = is_same ? nb::borrow(last) : small.load(bytes);
    // The call keeps its results for others, so this is not their sole reader.
    if (!value) value = load(result, false);
    if (!is_same) shared_bytes = is_immutable(last = value) ? bytes : std::string_view();
    PyList_SET_ITEM(values.ptr(), index, value.release().ptr());
    Py_DECREF(Py_None);
  }
  return values;
}

std::optional<nb::typed<nb::list, nb::any>> values(const PyCall& self, std::optional<double> timeout) {
  const rpc::Call& call = *self->object;
  const Time deadline = timeout > 0 ? deadline_in(timeout) : kNever;
  if (!wait(self, timeout) || call.report()) return std::nullopt;
  std::vector<memory::Fetch> fetches;
  // All are sent for at once, so that many hosts send at the same time.
  for (const memory::Blob& result : call.results()) {
    if (!result.is_here()) fetches.emplace_back(result);
  }
  for (const memory::Fetch& fetch : fetches) {
    if (deadline != kNever && !wait_interruptibly([&](Time until) { return fetch.wait(until); }, deadline))
      return std::nullopt;
  }
  return load_all(call.results());
}

std::vector<PyBlob> results_elsewhere(const PyCall& self) {
  if (!self->object->done() || self->object->report()) return {};
  rpc::Blobs results = self->object->results();
  std::erase_if(results, std::mem_fn(&memory::Blob::is_here));
  return transformed(results, to_blob);
}

bool wait_for_item(const PyCall& self, bool block) {
  const auto& call = self.get();
  if (block) refuse_waiting_on_self(self);
  const rpc::Caller::Blocked blocked(call.caller(), call.object.get());
  return wait_interruptibly([&](Time until) { return call.caller().wait_for_item(*call.object, until); },
                            block ? kNever : Time::min());
}

std::optional<PyBlob> take_item(const PyCall& self) {
  return std::optional<PyBlob>(self->caller().take_item(*self->object));
}

std::vector<std::uint64_t> take_ready(const PyWatcher& self, std::optional<double> timeout,
                                      const PyCall* among) {
  std::optional<rpc::Caller::Blocked> blocked;
  if (among != nullptr) blocked.emplace(among->get().caller(), nullptr);
  std::vector<std::uint64_t> ready;
  const auto take = [&, &watcher = *self.get()](Time until) {
    if (until != Time::min()) sys::wait_for(watcher.event().fd().get(), POLLIN, until);
    ready = watcher.take_ready();
    return !ready.empty();
  };
  wait_interruptibly(take, deadline_in(timeout));
  return ready;
}

PyRoute to_route(const PyNode& node, rpc::Route route) {
  return PyRoute({{.node = node.node.get(), .object = std::make_shared<const rpc::Route>(std::move(route))}});
}

PyRoute make_route(const PyNode& self, rpc::CallKind kind, std::string method,
                   const std::vector<std::tuple<rpc::WorkerId, std::uint32_t, bool>>& targets, bool one_group,
                   std::int64_t deadline_ns, std::uint32_t sources, bool awaits_only_pushes,
                   std::vector<rpc::WorkerId> needs, std::uint32_t guest, std::string guest_name) {
  rpc::Route route{.kind = kind,
                   .method = std::move(method),
                   .targets = transformed(targets, kFromTuple<rpc::Target>),
                   .one_group = one_group,
                   .deadline_ns = deadline_ns,
                   .sources = sources,
                   .awaits_only_pushes = awaits_only_pushes,
                   .needs = std::move(needs),
                   .guest = guest,
                   .guest_name = std::move(guest_name)};
  for (const rpc::Target& target : route.targets) route.groups = std::max(route.groups, target.group + 1);
  return to_route(self, std::move(route));
}

bool cancel(const PyCall& self, bool running) {
  const auto& call = self.get();
  call.caller().begin_cancel(*call.object, running);
  wait_aloud([&](Time until) { return call.caller().wait_for_cancel(*call.object, until); },
             concat("every rank to say whether ", rpc::call_name(call.object->id()), " can be cancelled"));
  return call.caller().was_cancelled(*call.object);
}

// Empty if the cluster has stopped.
memory::Blob answer_to(const std::shared_ptr<rpc::Node>& node, std::shared_ptr<rpc::Call> question) {
  const PyCall call({.node = node, .object = std::move(question)});
  wait(call, std::nullopt);
  const rpc::Blobs& results = call.get().object->results();
  return results.empty() ? memory::Blob() : results.front();
}

void bind_failure(nb::module_& module) {
  using Cause = rpc::Failure::Cause;
  nb::enum_<Cause>(module, "Cause")
      .value("raised", Cause::kRaised)
      .value("died", Cause::kDied)
      .value("cancelled", Cause::kCancelled)
      .value("stopped", Cause::kStopped)
      .value("overran", Cause::kOverran)
      .value("key_moved", Cause::kKeyMoved)
      .value("closed", Cause::kClosed);
  nb::class_<PyReport>(module, "Failure", "Any field but `is_handled` counts as reading it.")
      .def_prop_ro("is_handled", [](const PyReport& self) { return self->object->is_handled(); })
      .def_prop_ro("cause", [](const PyReport& self) { return read(self).cause; })
      .def_prop_ro("text", [](const PyReport& self) { return to_text(read(self).text); })
      .def_prop_ro("details", [](const PyReport& self) { return to_text(read(self).details); })
      .def_prop_ro("exception", [](const PyReport& self) { return PyBlob(read(self).exception); })
      .def_prop_ro("rank", [](const PyReport& self) { return read(self).rank; })
      .def_prop_ro("host_lost", [](const PyReport& self) { return read(self).host_lost; })
      .def_prop_ro("signal", [](const PyReport& self) { return read(self).signal; })
      .def_prop_ro("exit_code", [](const PyReport& self) { return read(self).exit_code; });
}

void bind_watcher(nb::module_& module) {
  nb::class_<PyWatcher>(module, "Watcher")
      .def("__init__", [](PyWatcher* self) { new (self) PyWatcher(std::make_shared<rpc::Watcher>()); })
      .def("fileno", [](const PyWatcher& self) { return self.get()->event().fd().get(); })
      .def("watch",
           [](const PyWatcher& self, const PyCall& call, std::uint64_t token) {
             call.get().caller().watch(*call.get().object, self.get(), token);
           })
      .def("take_ready", &take_ready, "timeout"_a.none(), "among"_a = nb::none(),
           "With one of the calls, the time counts as waiting for a result.");
}

void bind_call(nb::module_& module) {
  nb::class_<PyCall>(module, "Call")
      .def_prop_ro("id", [](const PyCall& self) { return self->object->id(); })
      .def("is_on", [](const PyCall& self, const PyNode& node) { return self->node == node.node.get(); })
      .def("wait", &wait, "timeout"_a.none())
      .def("values", &values, "timeout"_a.none(),
           "One for each group; None if it failed or the time ran out.")
      .def("results_elsewhere", &results_elsewhere)
      .def("refuse_waiting_on_self", &refuse_waiting_on_self)
      .def("cancel", &cancel, "running"_a = false)
      .def(
          "begin_cancel", [](const PyCall& self) { self->caller().begin_cancel(*self->object, false); },
          "As cancel(), with no wait for the outcome.")
      .def_prop_ro("started", [](const PyCall& self) { return self->object->started(); })
      .def("keep_items", [](const PyCall& self) { return self->caller().keep_items(*self->object); })
      .def("let_go",
           [](const PyCall& self) {
             if (self.is_ours()) self->caller().let_go(*self->object);
           })
      .def("hush", [](const PyCall& self) { self->caller().hush(*self->object); })
      .def(
          "abandon", [](const PyCall& self, bool forgive) { self->caller().abandon(*self->object, forgive); },
          "forgive"_a = false)
      .def("failure",
           [](const PyCall& self) {
             const rpc::Call& call = *self->object;
             return to_failure(self->node, call.done() ? call.report() : nullptr);
           })
      .def("explain",
           [](const PyCall& self) {
             const auto& call = self.get();
             return to_text(answer_to(call.node, call.caller().explain(*call.object)).heap_bytes());
           })
      .def("wait_for_item", &wait_for_item, "block"_a)
      .def("take_item", &take_item)
      .def("close_stream", [](const PyCall& self) {
        if (self.is_ours()) self->caller().close_stream(*self->object);
      });
}

}  // namespace

nb::str to_text(std::string_view bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"));
}

std::optional<PyReport> to_failure(std::shared_ptr<rpc::Node> node, std::shared_ptr<rpc::Report> report) {
  if (!report) return std::nullopt;
  return PyReport({.node = std::move(node), .object = std::move(report)});
}

void bind_calls(nb::module_& module) {
  bind_failure(module);
  bind_call(module);
  bind_watcher(module);

  nb::enum_<rpc::CallKind>(module, "CallKind")
      .value("method", rpc::CallKind::kMethod)
      .value("stream", rpc::CallKind::kStream)
      .value("constructor", rpc::CallKind::kConstructor)
      .value("guest_constructor", rpc::CallKind::kGuestConstructor)
      .value("push", rpc::CallKind::kPush)
      .value("put", rpc::CallKind::kPut)
      .value("take", rpc::CallKind::kTake)
      .value("request", rpc::CallKind::kRequest);

  nb::enum_<rpc::Count::What>(module, "Counted")
      .value("members", rpc::Count::What::kMembers)
      .value("items", rpc::Count::What::kItems)
      .value("lost_items", rpc::Count::What::kLostItems);

  nb::enum_<rpc::NoteChannel::Event>(module, "ChannelEvent")
      .value("connected", rpc::NoteChannel::Event::kConnected)
      .value("pushed", rpc::NoteChannel::Event::kPushed)
      .value("received", rpc::NoteChannel::Event::kReceived)
      .value("closed", rpc::NoteChannel::Event::kClosed)
      .value("failed", rpc::NoteChannel::Event::kFailed);

  nb::class_<PyRoute>(module, "Route")
      .def("submit_plain", &submit_plain, "None, with nothing sent, unless the arguments are plain.")
      .def("submit", &submit_packed)
      .def("with_key",
           [](const PyRoute& self, std::string key) {
             return PyRoute({{.node = self->node, .object = self->object}, std::move(key)});
           })
      .def("put", &put)
      .def("take", [](const PyRoute& self, std::uint32_t count) {
        return submit(self.get(), {.route = self->object, .count = count});
      });

  nb::class_<rpc::Span>(module, "Span").def_prop_ro("id", [](const rpc::Span& self) {
    return self.event.id;
  });

  nb::class_<PyNode>(module, "Node")
      .def("begin_span",
           [](const PyNode& self, const nb::bytes& name, std::uint32_t guest, std::uint64_t parent) {
             return self.node.get()->caller().begin_span({name.c_str(), name.size()}, guest, parent);
           })
      .def("end_span", [](const PyNode& self, const rpc::Span& span,
                          bool raised) { self.node.get()->caller().end_span(span, raised); })
      .def("route", &make_route, "kind"_a, "method"_a, "targets"_a, "one_group"_a, "deadline_ns"_a,
           "sources"_a, "awaits_only_pushes"_a, "needs"_a, "guest"_a, "guest_name"_a,
           "A target is a worker, its group, and whether it answers.")
      .def(
          "pool_route",
          [](const PyNode& self, rpc::PoolId pool, rpc::CallKind kind, std::string method, bool one_member,
             std::int64_t deadline_ns) {
            return to_route(self, {.kind = kind,
                                   .method = std::move(method),
                                   .targets = {},
                                   .one_group = one_member,
                                   .deadline_ns = deadline_ns,
                                   .pool = pool});
          },
          "pool"_a, "kind"_a, "method"_a, "one_member"_a, "deadline_ns"_a)
      .def(
          "unordered_route",
          [](const PyNode& self, std::string method, const std::vector<rpc::WorkerId>& workers) {
            rpc::Route route{.kind = rpc::CallKind::kPush,
                             .method = std::move(method),
                             .targets = {},
                             .is_unordered = true};
            for (const rpc::WorkerId worker : workers)
              route.targets.push_back({.worker = worker, .group = route.groups++});
            return to_route(self, std::move(route));
          },
          "For a step of a push into a pool, which waits for no call and holds up none.")
      .def("queue_route",
           [](const PyNode& self, rpc::QueueId queue, rpc::CallKind kind) {
             const char* method = kind == rpc::CallKind::kPut ? "put" : "take";
             return to_route(self, {.kind = kind, .method = method, .targets = {}, .queue = queue});
           })
      .def("release_key",
           [](const PyNode& self, rpc::PoolId pool, std::string key) {
             self.node.get()->caller().tell(rpc::ReleaseKey{.pool = pool, .key = std::move(key)});
           })
      .def("close_queue", [](const PyNode& self,
                             rpc::QueueId queue) { self.node.get()->caller().tell(rpc::CloseQueue{queue}); })
      .def(
          "count",
          [](const PyNode& self, rpc::Count::What what, std::uint32_t of) {
            const auto& node = self.node.get();
            const memory::Blob answer = answer_to(node, node->caller().count(what, of));
            return answer.empty() ? 0 : std::stoull(std::string(answer.heap_bytes()));
          },
          "Zero once the cluster has stopped.")
      .def("find_mesh",
           [](const PyNode& self, std::string name) {
             const auto& node = self.node.get();
             return load(answer_to(node, node->caller().find_mesh(std::move(name))), false);
           })
      .def("note_channel",
           [](const PyNode& self, rpc::NoteChannel::Event event, std::string channel, const nb::bytes& handle,
              std::uint64_t version) {
             self.node.get()->caller().tell(rpc::NoteChannel{.event = event,
                                                             .channel = std::move(channel),
                                                             .handle = to_string(handle),
                                                             .version = version});
           })
      .def("find_channel",
           [](const PyNode& self, std::string channel) {
             const auto& node = self.node.get();
             const memory::Blob answer = answer_to(node, node->caller().find_channel(std::move(channel)));
             return to_text(answer.heap_bytes());
           })
      .def("memory_usage", [](const PyNode& self) {
        // In use, cached, and ever allocated: this process's bytes of the arena.
        const memory::Allocator::Usage usage = self.node.get()->allocator().usage();
        return std::tuple(usage.leased, usage.cached, usage.ever_allocated);
      });
}

}  // namespace shoal::bindings
