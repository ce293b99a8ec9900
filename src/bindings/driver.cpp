#include "shoal/rpc/driver.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"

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
                        .fork_server = to_preparation(launch[3])});
  }
  return launches;
}

void construct(PyDriver* self, int agent_socket, int stack_file, std::string host, const nb::bytes& folder,
               const nb::bytes& package, std::uint64_t memory_limit, std::int64_t grace_ns,
               std::int64_t stall_ns, nb::handle stall_reporter, bool fold_output) {
  const rpc::Driver::Options options{.host = std::move(host),
                                     .agent = {.folder = to_string(folder),
                                               .package = to_string(package),
                                               .grace_ns = grace_ns,
                                               .stall_ns = stall_ns,
                                               .stall_reporter = to_command(stall_reporter),
                                               .fold_output = fold_output},
                                     .memory_limit = memory_limit};
  std::shared_ptr<rpc::Node> node =
      std::make_shared<rpc::Driver>(sys::Fd(agent_socket), sys::Fd(stack_file), options);
  new (self) PyDriver{{.node = ProcessLocal(std::move(node))}};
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

void stop(const PyDriver& self, const std::vector<rpc::WorkerId>& workers) {
  rpc::Driver& driver = self.driver();
  driver.stop(workers);
  wait_aloud([&](Time until) { return driver.wait_until_gone(workers, until); },
             "workers to finish their shutdown hooks and exit");
}

}  // namespace

void bind_driver(nb::module_& module) {
  nb::class_<PyDriver, PyNode>(module, "Driver")
      .def("__init__", &construct, nb::kw_only(), nb::arg("agent_socket"), nb::arg("stack_file"),
           nb::arg("host"), nb::arg("folder"), nb::arg("package"), nb::arg("memory_limit"),
           nb::arg("grace_ns"), nb::arg("stall_ns"), nb::arg("stall_reporter"), nb::arg("fold_output"))
      .def("spawn", &start<std::string, &rpc::Driver::spawn>)
      .def("respawn", &start<Workers, &rpc::Driver::respawn>)
      .def("publish",
           [](const PyDriver& self, const std::string& mesh, std::vector<rpc::WorkerId> workers,
              const PyBlob& handle) { self.driver().publish(mesh, std::move(workers), handle.get()); })
      .def("withdraw", [](const PyDriver& self, const std::string& mesh) { self.driver().withdraw(mesh); })
      .def("is_taken",
           [](const PyDriver& self, const std::string& mesh) { return self.driver().is_taken(mesh); })
      .def("workers", [](const PyDriver& self) { return self.driver().workers(); })
      .def("stop", &stop)
      .def("close", [](const PyDriver& self) { without_gil([&driver = self.driver()] { driver.close(); }); });
}

}  // namespace shoal::bindings
