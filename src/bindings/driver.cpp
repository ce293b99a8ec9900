#include "bindings/driver.h"

namespace shoal::bindings {
namespace {

using Workers = std::vector<rpc::WorkerId>;
// Paths and variables come as bytes, since they need not be valid UTF-8.
using PyCommand = std::tuple<std::vector<nb::bytes>, std::vector<nb::bytes>, nb::bytes>;
using PyPreparation = std::optional<std::pair<PyCommand, std::string>>;
using PyLaunch = std::tuple<PyCommand, nb::bytes, PyPreparation, PyPreparation, rpc::HostId, bool>;

sys::Command to_command(const PyCommand& command) {
  const auto& [arguments, environment, directory] = command;
  return {transformed(arguments, to_string), transformed(environment, to_string), to_string(directory)};
}

rpc::Launch to_launch(const PyLaunch& launch) {
  const auto to_step = [](const PyPreparation& step) {
    return step ? rpc::Preparation{to_command(step->first), step->second} : rpc::Preparation{};
  };
  const auto& [command, interpreter, builder, fork_server, host, has_only_changes] = launch;
  return {to_command(command), to_string(interpreter), to_step(builder), to_step(fork_server), host,
          has_only_changes};
}

void construct(PyDriver* self, int agent_socket, int stack_file, std::string host, const nb::bytes& folder,
               const nb::bytes& package, const PySettings& settings) {
  const rpc::Driver::Options options{.host = std::move(host),
                                     .agent = to_options(settings, folder, package),
                                     .memory_limit = nb::cast<std::uint64_t>(settings["memory_limit"])};
  new (self)
      PyDriver{PyNode(std::make_shared<rpc::Driver>(sys::Fd(agent_socket), sys::Fd(stack_file), options))};
}

// `place` is a new mesh's name, the workers to replace, or a mesh and its new ranks.
template <class Place, auto Start>
Workers start(const PyDriver& self, const Place& place, const std::vector<PyLaunch>& tuples, Workers gone,
              std::string reason) {
  std::vector<rpc::Launch> launches = transformed(tuples, to_launch);
  return without_gil([&, &driver = self.driver()] {
    return (driver.*Start)(place, std::move(launches), {std::move(gone), std::move(reason)});
  });
}

void wait_until_gone(const PyDriver& self, const Workers& workers, std::optional<double> timeout) {
  const auto is_over = [&, &driver = self.driver(), end = deadline_in(timeout)](Time until) {
    return driver.wait_until_gone(workers, std::min(until, end)) || Clock::now() >= end;
  };
  wait_aloud(is_over, "workers to finish their shutdown hooks and exit");
}

bool wait_for_calls(const PyDriver& self, const rpc::StopScope& scope, double timeout) {
  rpc::Driver& driver = self.driver();
  return wait_interruptibly([&](Time until) { return driver.wait_for_calls(scope, until); },
                            deadline_in(timeout));
}

auto backlog(const PyDriver& self, const rpc::StopScope& scope) {
  const rpc::Backlog left = self.driver().backlog(scope);
  return std::tuple(left.calls, left.original, transformed(left.lines, to_text));
}

auto unread_errors(const PyDriver& self) {
  return transformed(self.driver().unread_errors(), [&](const auto& error) {
    return std::pair(to_text(error.first), to_failure(self.node.get(), error.second));
  });
}

auto channels(const PyDriver& self) {
  return transformed(self.driver().channels(), [](const rpc::OpenChannel& channel) {
    return std::tuple(channel.name, to_bytes(channel.handle), channel.was_pushed);
  });
}

template <class Change>
void change_pools(const PyDriver& self, const Change& change) {
  self.driver().with_sequencer([&](rpc::Sequencer& sequencer) { sequencer.change_pools(change); });
}

void add_member(const PyDriver& self, rpc::PoolId pool, std::uint32_t index, const Workers& workers,
                std::size_t answering, bool is_admitted) {
  std::vector<rpc::Target> ranks;
  for (const rpc::WorkerId worker : workers)
    ranks.push_back({.worker = worker, .answers = ranks.size() == answering});
  change_pools(self, [&](auto& pools) { pools.add_member(pool, index, std::move(ranks), is_admitted); });
}

void close_pool(const PyDriver& self, rpc::PoolId pool, std::string text, bool has_failed) {
  self.driver().publish_census();  // while it has its members
  using Cause = rpc::Failure::Cause;
  const rpc::Failure refusal{.cause = has_failed ? Cause::kRaised : Cause::kCancelled,
                             .text = std::move(text)};
  self.driver().with_sequencer([&](rpc::Sequencer& sequencer) { sequencer.close_pool(pool, refusal); });
}

void give(const PyDriver& self, rpc::Answer answer) {
  self.driver().with_sequencer([&](rpc::Sequencer& sequencer) { sequencer.give(std::move(answer)); });
}

void bind_serving(nb::module_& module, nb::class_<PyDriver, PyNode>& driver) {
  using Event = rpc::PoolEvent;
  nb::enum_<Event::Kind>(module, "PoolEventKind")
      .value("ready", Event::Kind::kReady)
      .value("gone", Event::Kind::kGone)
      .value("request", Event::Kind::kRequest)
      .value("timeout", Event::Kind::kTimeout);
  using Admission = rpc::PoolScheduler::Admission;
  nb::enum_<Admission>(module, "Admission")
      .value("none", Admission::kNone)
      .value("own_calls", Admission::kOwnCalls)
      .value("all", Admission::kAll);
  nb::class_<Event>(module, "PoolEvent")
      .def_ro("kind", &Event::kind)
      .def_ro("pool", &Event::pool)
      .def_ro("member", &Event::member)
      .def_ro("call", &Event::call)
      .def_prop_ro("caller", [](const Event& self) { return rpc::caller_of(self.call); })
      .def_prop_ro("cause", [](const Event& self) { return to_text(self.cause); })
      .def_prop_ro("arguments", [](const Event& self) { return to_blob(self.arguments); });
  driver
      .def("open_pool",
           [](const PyDriver& self, std::string name, std::size_t limit) {
             rpc::PoolId pool = 0;
             change_pools(self, [&](auto& pools) { pool = pools.open(std::move(name), limit); });
             self.driver().publish_census();
             return pool;
           })
      .def("set_pool_size",
           [](const PyDriver& self, rpc::PoolId pool, std::size_t size) {
             change_pools(self, [&](auto& pools) { pools.set_size(pool, size); });
           })
      .def("add_member", &add_member, "pool"_a, "index"_a, "workers"_a, "answering"_a, "is_admitted"_a)
      .def("admit",
           [](const PyDriver& self, rpc::PoolId pool, std::uint32_t index, Admission admission) {
             change_pools(self, [&](auto& pools) { pools.admit(pool, index, admission); });
           })
      .def("is_in_plain_call",
           [](const PyDriver& self, rpc::PoolId pool, std::uint32_t index) {
             bool is_in_one = false;
             change_pools(self, [&](auto& pools) { is_in_one = pools.is_in_plain_call(pool, index); });
             return is_in_one;
           })
      .def("kill_member",
           [](const PyDriver& self, rpc::PoolId pool, std::uint32_t index, const std::string& reason) {
             change_pools(self, [&](auto& pools) { pools.kill_member(pool, index, reason); });
           })
      .def("remove_member",
           [](const PyDriver& self, rpc::PoolId pool, std::uint32_t index) {
             change_pools(self, [&](auto& pools) { pools.remove_member(pool, index); });
           })
      .def("close_pool", &close_pool, "pool"_a, "text"_a, "has_failed"_a)
      .def(
          "next_pool_event",
          [](const PyDriver& self, std::optional<double> timeout) {
            return without_gil(
                [&core = self.driver(), end = deadline_in(timeout)] { return core.next_pool_event(end); });
          },
          "timeout"_a.none())
      .def("answer", [](const PyDriver& self, rpc::CallId request,
                        const PyBlob& value) { give(self, {.call = request, .results = {value.get()}}); })
      .def("refuse",
           [](const PyDriver& self, rpc::CallId request, std::string text, const PyBlob& exception) {
             give(self, {.call = request,
                         .failure = rpc::Failure{.text = std::move(text), .exception = exception.get()}});
           })
      .def("open_queue",
           [](const PyDriver& self, std::string name, std::uint64_t items, std::uint64_t bytes) {
             const rpc::QueueId queue = self.driver().with_sequencer([&](rpc::Sequencer& sequencer) {
               return sequencer.open_queue(std::move(name), items, bytes);
             });
             self.driver().publish_census();
             return queue;
           })
      .def("close_queues", [](const PyDriver& self) {
        self.driver().with_sequencer([](rpc::Sequencer& sequencer) { sequencer.close_queues(); });
      });
}

}  // namespace

rpc::AgentOptions to_options(const nb::dict& settings, const nb::bytes& folder, const nb::bytes& package) {
  return {.folder = to_string(folder),
          .package = to_string(package),
          .grace_ns = nb::cast<std::int64_t>(settings["grace_ns"]),
          .stall_ns = nb::cast<std::int64_t>(settings["stall_ns"]),
          .stall_reporter = to_command(nb::cast<PyCommand>(settings["stall_reporter"])),
          .fold_output = nb::cast<bool>(settings["fold_output"])};
}

void bind_driver(nb::module_& module) {
  module.attr("PROTOCOL") = wire::kVersion;
  nb::class_<rpc::StopScope>(module, "StopScope");  // NOLINT(bugprone-unused-raii): it registers the type
  module.attr("QUEUE_ITEMS") = limits::kQueueItems;
  nb::class_<PyDriver, PyNode> driver(module, "Driver");
  bind_serving(module, driver);
  bind_hosts(module, driver);
  driver
      .def("__init__", &construct, "agent_socket"_a, "stack_file"_a, "host"_a, "folder"_a, "package"_a,
           "settings"_a)
      .def("open_journals", [](const PyDriver& self) { return self.driver().open_journals().release(); })
      .def("spawn", &start<std::string, &rpc::Driver::spawn>, "mesh"_a, "launches"_a, "gone"_a, "reason"_a)
      .def("respawn", &start<Workers, &rpc::Driver::respawn>, "old"_a, "launches"_a, "gone"_a, "reason"_a)
      .def("extend", &start<std::pair<std::string, std::vector<std::uint32_t>>, &rpc::Driver::extend>,
           "mesh_and_ranks"_a, "launches"_a, "gone"_a, "reason"_a)
      .def("publish",
           [](const PyDriver& self, const std::string& mesh, std::vector<rpc::WorkerId> workers,
              const PyBlob& handle) { self.driver().publish(mesh, std::move(workers), handle.get()); })
      .def("withdraw", [](const PyDriver& self, const std::string& mesh) { self.driver().withdraw(mesh); })
      .def("is_taken",
           [](const PyDriver& self, const std::string& mesh) { return self.driver().is_taken(mesh); })
      .def("workers", [](const PyDriver& self) { return self.driver().workers(); })
      .def("channels", &channels,
           "With their handles, and whether they were pushed. The latest pushed is last.")
      .def("scope_of", [](const PyDriver& self, const Workers& workers,
                          std::uint32_t guest) { return self.driver().scope_of(workers, guest); })
      .def("wait_for_calls", &wait_for_calls)
      .def("backlog", &backlog,
           "How many calls are left, how many predate the stop, and the oldest in words.")
      .def("unread_errors", &unread_errors)
      .def("note_closing", [](const PyDriver& self) { self.driver().note_closing(); })
      .def("stop", [](const PyDriver& self, const Workers& workers) { self.driver().stop(workers); })
      .def("wait_until_gone", &wait_until_gone, "workers"_a, "timeout"_a = nb::none())
      .def("close", [](const PyDriver& self) { without_gil([&core = self.driver()] { core.close(); }); });
}

}  // namespace shoal::bindings
