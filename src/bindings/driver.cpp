#include "shoal/rpc/driver.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "shoal/rpc/relay.h"

namespace shoal::bindings {
namespace {

struct PyDriver : PyNode {
  [[nodiscard]] rpc::Driver& driver() const { return dynamic_cast<rpc::Driver&>(*node.get()); }
};

// Paths and variables come as bytes, since they need not be valid UTF-8.
std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::vector<std::string> to_strings(nb::handle sequence) {
  std::vector<std::string> strings;
  for (const nb::handle item : sequence) strings.push_back(to_string(nb::cast<nb::bytes>(item)));
  return strings;
}

using Workers = std::vector<rpc::WorkerId>;

sys::Command to_command(nb::handle command) {
  return {.arguments = to_strings(command[0]),
          .environment = to_strings(command[1]),
          .directory = to_string(nb::cast<nb::bytes>(command[2]))};
}

rpc::Preparation to_preparation(nb::handle pair) {
  if (pair.is_none()) return {};
  return {.command = to_command(pair[0]), .doing = nb::cast<std::string>(pair[1])};
}

std::vector<rpc::Launch> to_launches(const nb::list& tuples) {
  std::vector<rpc::Launch> launches;
  for (const nb::handle launch : tuples) {
    launches.push_back({.command = to_command(launch[0]),
                        .interpreter = to_string(nb::cast<nb::bytes>(launch[1])),
                        .builder = to_preparation(launch[2]),
                        .fork_server = to_preparation(launch[3]),
                        .host = nb::cast<rpc::HostId>(launch[4])});
  }
  return launches;
}

// `settings` is the same on every host.
rpc::AgentOptions to_options(const nb::dict& settings, const nb::bytes& folder, const nb::bytes& package) {
  return {.folder = to_string(folder),
          .package = to_string(package),
          .grace_ns = nb::cast<std::int64_t>(settings["grace_ns"]),
          .stall_ns = nb::cast<std::int64_t>(settings["stall_ns"]),
          .stall_reporter = to_command(settings["stall_reporter"]),
          .fold_output = nb::cast<bool>(settings["fold_output"])};
}

rpc::HostSockets to_sockets(const nb::dict& fds) {
  const auto take = [&fds](const char* kind) { return sys::Fd(nb::cast<int>(fds[kind])); };
  return {.lifeline = take("lifeline"), .calls = take("calls"), .bulk = take("bulk"), .agent = take("agent")};
}

void construct(PyDriver* self, int agent_socket, int stack_file, std::string host, const nb::bytes& folder,
               const nb::bytes& package, const nb::dict& settings) {
  const rpc::Driver::Options options{.host = std::move(host),
                                     .agent = to_options(settings, folder, package),
                                     .memory_limit = nb::cast<std::uint64_t>(settings["memory_limit"])};
  std::shared_ptr<rpc::Node> node =
      std::make_shared<rpc::Driver>(sys::Fd(agent_socket), sys::Fd(stack_file), options);
  new (self) PyDriver{{.node = ProcessLocal(std::move(node))}};
}

rpc::HostId add_host(const PyDriver& self, std::string name, std::string address, std::uint16_t port,
                     std::int64_t patience_ns, const nb::dict& fds) {
  rpc::HostSockets sockets = to_sockets(fds);
  rpc::HostId host = 0;
  without_gil([&, &driver = self.driver()] {
    host = driver.add_host({.name = std::move(name), .address = std::move(address), .port = port},
                           Duration(patience_ns), std::move(sockets));
  });
  return host;
}

void bind_relay(nb::module_& module) {
  using rpc::Relay;
  nb::class_<Relay>(module, "Relay")
      .def("__init__",
           [](Relay* self, int agent_socket, rpc::HostId host, const nb::bytes& folder,
              const nb::bytes& package, const nb::dict& settings, const nb::dict& fds) {
             new (self)
                 Relay(host, sys::Fd(agent_socket), to_sockets(fds), to_options(settings, folder, package),
                       nb::cast<std::uint64_t>(settings["memory_limit"]));
           })
      .def("next_wanted_host",
           [](Relay& self) {
             std::optional<rpc::HostAddress> wanted;
             without_gil([&] { wanted = self.next_wanted_host(); });
             return wanted ? nb::object(nb::make_tuple(wanted->host, wanted->address, wanted->port))
                           : nb::none();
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
Workers start(const PyDriver& self, const Place& place, const nb::list& tuples, Workers gone,
              std::string reason) {
  std::vector<rpc::Launch> launches = to_launches(tuples);
  rpc::Driver& driver = self.driver();
  Workers workers;
  without_gil(
      [&] { workers = (driver.*Start)(place, std::move(launches), {std::move(gone), std::move(reason)}); });
  return workers;
}

void wait_until_gone(const PyDriver& self, const Workers& workers, std::optional<double> timeout) {
  rpc::Driver& driver = self.driver();
  const Time end = deadline_in(timeout);
  wait_aloud(
      [&](Time until) {
        return driver.wait_until_gone(workers, std::min(until, end)) || Clock::now() >= end;
      },
      "workers to finish their shutdown hooks and exit");
}

bool wait_for_calls(const PyDriver& self, const rpc::StopScope& scope, double timeout) {
  rpc::Driver& driver = self.driver();
  return wait_interruptibly([&](Time until) { return driver.wait_for_calls(scope, until); },
                            deadline_in(timeout));
}

nb::tuple backlog(const PyDriver& self, const rpc::StopScope& scope) {
  const rpc::Backlog left = self.driver().backlog(scope);
  nb::list lines;
  for (const std::string& line : left.lines) lines.append(to_text(line));
  return nb::make_tuple(left.calls, left.original, lines);
}

nb::list unread_errors(const PyDriver& self) {
  nb::list errors;
  for (auto& [line, report] : self.driver().unread_errors())
    errors.append(nb::make_tuple(to_text(line), to_failure(self.node.get(), std::move(report))));
  return errors;
}

nb::list channels(const PyDriver& self) {
  nb::list open;
  for (const rpc::OpenChannel& channel : self.driver().channels())
    open.append(nb::make_tuple(channel.name, nb::bytes(channel.handle.data(), channel.handle.size()),
                               channel.was_pushed));
  return open;
}

}  // namespace

void bind_driver(nb::module_& module) {
  bind_relay(module);
  module.attr("PROTOCOL") = wire::kVersion;
  nb::class_<rpc::StopScope>(module, "StopScope");  // NOLINT(bugprone-unused-raii): it registers the type
  nb::class_<PyDriver, PyNode>(module, "Driver")
      .def("__init__", &construct)
      .def("add_host", &add_host)
      .def("loss_of", [](const PyDriver& self, rpc::HostId host) { return self.driver().loss_of(host); })
      .def("spawn", &start<std::string, &rpc::Driver::spawn>)
      .def("respawn", &start<Workers, &rpc::Driver::respawn>)
      .def("publish",
           [](const PyDriver& self, const std::string& mesh, std::vector<rpc::WorkerId> workers,
              const PyBlob& handle) { self.driver().publish(mesh, std::move(workers), handle.get()); })
      .def("withdraw", [](const PyDriver& self, const std::string& mesh) { self.driver().withdraw(mesh); })
      .def("is_taken",
           [](const PyDriver& self, const std::string& mesh) { return self.driver().is_taken(mesh); })
      .def("workers", [](const PyDriver& self) { return self.driver().workers(); })
      .def("channels", &channels)
      .def("scope_of", [](const PyDriver& self, const Workers& workers,
                          std::uint32_t guest) { return self.driver().scope_of(workers, guest); })
      .def("wait_for_calls", &wait_for_calls)
      .def("backlog", &backlog)
      .def("unread_errors", &unread_errors)
      .def("note_closing", [](const PyDriver& self) { self.driver().note_closing(); })
      .def("stop", [](const PyDriver& self, const Workers& workers) { self.driver().stop(workers); })
      .def("wait_until_gone", &wait_until_gone, nb::arg("workers"), nb::arg("timeout") = nb::none())
      .def("close", [](const PyDriver& self) { without_gil([&driver = self.driver()] { driver.close(); }); });
}

}  // namespace shoal::bindings
