// The tree of hosts, as the driver and a host daemon see it.

#include "bindings/driver.h"
#include "shoal/rpc/relay.h"

namespace shoal::bindings {
namespace {

using rpc::HostEvent;
using rpc::HostId;
using rpc::Relay;
using rpc::RemoteHosts;
using PySockets = nb::typed<nb::dict, nb::str, PySocket>;

rpc::HostSockets to_sockets(const nb::dict& sockets) {
  const auto take = [&sockets](const char* kind) { return to_socket(nb::cast<PySocket>(sockets[kind])); };
  return {
      .lifeline = take("lifeline").fd, .calls = take("calls"), .bulk = take("bulk"), .agent = take("agent")};
}

void bind_events(nb::module_& module) {
  nb::enum_<HostEvent::Kind>(module, "HostEventKind")
      .value("message", HostEvent::Kind::kMessage)
      .value("wanted", HostEvent::Kind::kWanted)
      .value("detached", HostEvent::Kind::kDetached)
      .value("attached", HostEvent::Kind::kAttached)
      .value("lost", HostEvent::Kind::kLost);
  nb::class_<HostEvent>(module, "HostEvent")
      .def_ro("kind", &HostEvent::kind)
      .def_prop_ro("host", [](const HostEvent& self) { return self.who.host; })
      .def_prop_ro("listen_address",
                   [](const HostEvent& self) { return std::pair(self.who.address, self.who.port); })
      .def_prop_ro("message", [](const HostEvent& self) { return to_bytes(self.bytes); });
}

void bind_relay(nb::module_& module) {
  nb::class_<Relay>(module, "Relay")
      .def("__init__",
           [](Relay* self, int agent_socket, HostId host, const nb::bytes& folder, const nb::bytes& package,
              const PySettings& settings, std::int64_t patience_ns) {
             new (self) Relay(host, sys::Fd(agent_socket), to_options(settings, folder, package),
                              nb::cast<std::uint64_t>(settings["memory_limit"]), Duration(patience_ns));
           })
      .def("set_parent", [](Relay& self, HostId parent,
                            const PySockets& sockets) { self.set_parent(parent, to_sockets(sockets)); })
      .def("add_child", [](Relay& self, HostId host, std::uint32_t move,
                           const PySockets& sockets) { self.add_child(host, move, to_sockets(sockets)); })
      .def("add_peer",
           [](Relay& self, HostId host, const PySocket& socket, std::int64_t patience_ns) {
             self.add_peer(host, to_socket(socket), Duration(patience_ns));
           })
      .def("give_up_on",
           [](Relay& self, HostId host, std::string why) { self.objects().give_up_on(host, std::move(why)); })
      .def("tell_driver", [](Relay& self, const nb::bytes& message) { self.tell_driver(to_string(message)); })
      .def("next_host_event", [](Relay& self) { return without_gil([&] { return self.next_event(); }); })
      .def("close", [](Relay& self) { return without_gil([&] { return self.close(); }); })
      .def("wait_for_children",
           [](Relay& self, double timeout) {
             return without_gil([&] { return self.node().wait_for_children(deadline_in(timeout)); });
           })
      .def("say_leaving", &Relay::say_leaving)
      .def("is_cut_off", &Relay::is_cut_off)
      .def("hang_up", [](Relay& self) { self.node().hang_up(); });
}

auto place_host(const PyDriver& self, HostId host, std::size_t fanout, std::size_t of_root) {
  const auto place =
      self.driver().with_hosts([&](RemoteHosts& hosts) { return hosts.place(host, fanout, of_root); });
  return place ? std::optional(std::tuple(place->parent.host,
                                          std::pair(place->parent.address, place->parent.port), place->move,
                                          place->depth))
               : std::nullopt;
}

}  // namespace

void bind_hosts(nb::module_& module, nb::class_<PyDriver, PyNode>& driver) {
  bind_events(module);
  bind_relay(module);
  driver
      .def("add_host",
           [](const PyDriver& self, HostId host, std::string name, std::string address, std::uint16_t port,
              std::int64_t patience_ns) {
             self.driver().add_host(
                 {.host = host, .name = std::move(name), .address = std::move(address), .port = port},
                 Duration(patience_ns));
           })
      .def("place_host", &place_host,
           "Its parent, where that listens, a count of its moves, and its depth. None if it was lost.")
      .def("add_child",
           [](const PyDriver& self, HostId host, std::uint32_t move, const PySockets& sockets) {
             self.driver().add_child(host, move, to_sockets(sockets));
           })
      .def("admit_host", [](const PyDriver& self, HostId host) { self.driver().admit_host(host); })
      .def("lose_host",
           [](const PyDriver& self, HostId host, std::string why) {
             self.driver().with_hosts([&](RemoteHosts& hosts) { hosts.lose(host, std::move(why)); });
           })
      .def(
          "lose_orphan",
          [](const PyDriver& self, HostId host, bool is_silent) {
            self.driver().with_hosts([&](RemoteHosts& hosts) { hosts.lose_orphan(host, is_silent); });
          },
          "host"_a, "is_silent"_a)
      .def("loss_of",
           [](const PyDriver& self, HostId host) {
             return self.driver().with_hosts([&](const RemoteHosts& hosts) { return hosts.loss_of(host); });
           })
      .def("is_attached",
           [](const PyDriver& self, HostId host) {
             return self.driver().with_hosts(
                 [&](const RemoteHosts& hosts) { return hosts.is_attached(host); });
           })
      .def("subtree_of",
           [](const PyDriver& self, HostId host) {
             return self.driver().with_hosts(
                 [&](const RemoteHosts& hosts) { return hosts.tree().subtree_of(host); });
           })
      .def("add_peer",
           [](const PyDriver& self, HostId host, const PySocket& socket, std::int64_t patience_ns) {
             self.driver().hosts().objects().add_peer(host, to_socket(socket), Duration(patience_ns));
           })
      .def("give_up_on",
           [](const PyDriver& self, HostId host, std::string why) {
             self.driver().hosts().objects().give_up_on(host, std::move(why));
           })
      .def("tell_host",
           [](const PyDriver& self, HostId host, const nb::bytes& message) {
             self.driver().with_hosts(
                 [&](RemoteHosts& hosts) { hosts.tell(host, rpc::DaemonMessage{to_string(message)}); });
           })
      .def("next_host_event",
           [](const PyDriver& self) {
             return without_gil([&hosts = self.driver().hosts()] { return hosts.next_event(); });
           })
      .def("wait_for_children", [](const PyDriver& self, double timeout) {
        return without_gil(
            [&, &hosts = self.driver().hosts()] { return hosts.wait_for_children(deadline_in(timeout)); });
      });
}

}  // namespace shoal::bindings
