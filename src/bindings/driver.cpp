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

std::vector<rpc::WorkerId> spawn(const PyDriver& self, const std::string& mesh, const nb::list& tuples) {
  std::vector<sys::Command> commands;
  for (const nb::handle command : tuples) {
    commands.push_back({.arguments = to_strings(command[0]),
                        .environment = to_strings(command[1]),
                        .directory = to_string(nb::cast<nb::bytes>(command[2]))});
  }
  rpc::Driver& driver = self.driver();
  std::vector<rpc::WorkerId> workers;
  without_gil([&] { workers = driver.spawn(mesh, std::move(commands)); });
  return workers;
}

void stop(const PyDriver& self, const std::vector<rpc::WorkerId>& workers) {
  rpc::Driver& driver = self.driver();
  driver.stop(workers);
  wait_aloud([&](Time until) { return driver.wait_until_gone(workers, until); }, "killed workers to exit");
}

}  // namespace

void bind_driver(nb::module_& module) {
  nb::class_<PyDriver, PyNode>(module, "Driver")
      .def("__init__",
           [](PyDriver* self, int agent_socket, std::string host, const nb::bytes& folder,
              std::uint64_t memory_limit) {
             const rpc::Driver::Options options{
                 .host = std::move(host), .folder = to_string(folder), .memory_limit = memory_limit};
             std::shared_ptr<rpc::Node> node = std::make_shared<rpc::Driver>(sys::Fd(agent_socket), options);
             new (self) PyDriver{{.node = ProcessLocal(std::move(node))}};
           })
      .def("spawn", &spawn)
      .def("publish",
           [](const PyDriver& self, const std::string& mesh, std::vector<rpc::WorkerId> workers,
              const PyBlob& handle) { self.driver().publish(mesh, std::move(workers), handle.get()); })
      .def("is_taken",
           [](const PyDriver& self, const std::string& mesh) { return self.driver().is_taken(mesh); })
      .def("workers", [](const PyDriver& self) { return self.driver().workers(); })
      .def("stop", &stop)
      .def("close", [](const PyDriver& self) { without_gil([&driver = self.driver()] { driver.close(); }); });
}

}  // namespace shoal::bindings
