#include "shoal/rpc/driver.h"

#include "bindings/bindings.h"
#include "shoal/rpc/relay.h"

namespace shoal::bindings {
namespace {

struct PyDriver : PyNode {
  [[nodiscard]] rpc::Driver& driver() const { return dynamic_cast<rpc::Driver&>(*node.get()); }
};

using Workers = std::vector<rpc::WorkerId>;
// Paths and variables come as bytes, since they need not be valid UTF-8.
using PyCommand = std::tuple<std::vector<nb::bytes>, std::vector<nb::bytes>, nb::bytes>;
using PyPreparation = std::optional<std::pair<PyCommand, std::string>>;
using PyLaunch = std::tuple<PyCommand, nb::bytes, PyPreparation, PyPreparation, rpc::HostId>;
using PySockets = nb::typed<nb::dict, nb::str, int>;

struct PySettings : nb::dict {
  static constexpr auto Name = nb::detail::const_name("Settings");  // NOLINT: nanobind's name for it
  using dict::dict;
};

sys::Command to_command(const PyCommand& command) {
  const auto& [arguments, environment, directory] = command;
  return {transformed(arguments, to_string), transformed(environment, to_string), to_string(directory)};
}

rpc::Launch to_launch(const PyLaunch& launch) {
  const auto to_step = [](const PyPreparation& step) {
    return step ? rpc::Preparation{to_command(step->first), step->second} : rpc::Preparation{};
  };
  const auto& [command, interpreter, builder, fork_server, host] = launch;
  return {to_command(command), to_string(interpreter), to_step(builder), to_step(fork_server), host};
}

rpc::AgentOptions to_options(const nb::dict& settings, const nb::bytes& folder, const nb::bytes& package) {
  return {.folder = to_string(folder),
          .package = to_string(package),
          .grace_ns = nb::cast<std::int64_t>(settings["grace_ns"]),
          .stall_ns = nb::cast<std::int64_t>(settings["stall_ns"]),
          .stall_reporter = to_command(nb::cast<PyCommand>(settings["stall_reporter"])),
          .fold_output = nb::cast<bool>(settings["fold_output"])};
}

rpc::HostSockets to_sockets(const nb::dict& fds) {
  const auto take = [&fds](const char* kind) { return sys::Fd(nb::cast<int>(fds[kind])); };
  return {.lifeline = take("lifeline"), .calls = take("calls"), .bulk = take("bulk"), .agent = take("agent")};
}

void construct(PyDriver* self, int agent_socket, int stack_file, std::string host, const nb::bytes& folder,
               const nb::bytes& package, const PySettings& settings) {
  const rpc::Driver::Options options{.host = std::move(host),
                                     .agent = to_options(settings, folder, package),
                                     .memory_limit = nb::cast<std::uint64_t>(settings["memory_limit"])};
  new (self)
      PyDriver{PyNode(std::make_shared<rpc::Driver>(sys::Fd(agent_socket), sys::Fd(stack_file), options))};
}

rpc::HostId add_host(const PyDriver& self, std::string name, std::string address, std::uint16_t port,
                     std::int64_t patience_ns, const PySockets& fds) {
  rpc::HostSockets sockets = to_sockets(fds);
  return without_gil([&, &driver = self.driver()] {
    return driver.add_host({.name = std::move(name), .address = std::move(address), .port = port},
                           Duration(patience_ns), std::move(sockets));
  });
}

void bind_relay(nb::module_& module) {
  using rpc::Relay;
  nb::class_<Relay>(module, "Relay")
      .def("__init__",
           [](Relay* self, int agent_socket, rpc::HostId host, const nb::bytes& folder,
              const nb::bytes& package, const PySettings& settings, const PySockets& fds) {
             new (self)
                 Relay(host, sys::Fd(agent_socket), to_sockets(fds), to_options(settings, folder, package),
                       nb::cast<std::uint64_t>(settings["memory_limit"]));
           })
      .def("next_wanted_host",
           [](Relay& self) {
             const auto wanted = without_gil([&] { return self.next_wanted_host(); });
             return wanted ? std::optional(std::tuple(wanted->host, wanted->address, wanted->port))
                           : std::nullopt;
           })
      .def("add_peer",
           [](Relay& self, rpc::HostId host, int fd, std::int64_t patience_ns) {
             self.objects().add_peer(host, sys::Fd(fd), Duration(patience_ns));
           })
      .def("give_up_on", [](Relay& self, rpc::HostId host,
                            std::string why) { self.objects().give_up_on(host, std::move(why)); })
      .def("close", &Relay::close);
}

// `place` is a new mesh's name, or the workers to replace.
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

}  // namespace

void bind_driver(nb::module_& module) {
  bind_relay(module);
  module.attr("PROTOCOL") = wire::kVersion;
  nb::class_<rpc::StopScope>(module, "StopScope");  // NOLINT(bugprone-unused-raii): it registers the type
  nb::class_<PyDriver, PyNode>(module, "Driver")
      .def("__init__", &construct, "agent_socket"_a, "stack_file"_a, "host"_a, "folder"_a, "package"_a,
           "settings"_a)
      .def("add_host", &add_host, "name"_a, "address"_a, "port"_a, "patience_ns"_a, "fds"_a)
      .def("loss_of", [](const PyDriver& self, rpc::HostId host) { return self.driver().loss_of(host); })
      .def("spawn", &start<std::string, &rpc::Driver::spawn>, "mesh"_a, "launches"_a, "gone"_a, "reason"_a)
      .def("respawn", &start<Workers, &rpc::Driver::respawn>, "old"_a, "launches"_a, "gone"_a, "reason"_a)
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
      .def("close", [](const PyDriver& self) { without_gil([&driver = self.driver()] { driver.close(); }); });
}

}  // namespace shoal::bindings
