// What the bindings of the driver and of the other hosts share.
#pragma once

#include "bindings/bindings.h"
#include "shoal/rpc/driver.h"

namespace shoal::bindings {

struct PyDriver : PyNode {
  [[nodiscard]] rpc::Driver& driver() const { return dynamic_cast<rpc::Driver&>(*node.get()); }
};

struct PySettings : nb::dict {
  static constexpr auto Name = nb::detail::const_name("Settings");  // NOLINT: nanobind's name for it
  using dict::dict;
};

rpc::AgentOptions to_options(const nb::dict& settings, const nb::bytes& folder, const nb::bytes& package);
void bind_hosts(nb::module_& module, nb::class_<PyDriver, PyNode>& driver);

}  // namespace shoal::bindings
