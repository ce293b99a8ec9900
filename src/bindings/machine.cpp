// What this machine allows.

#include "bindings/bindings.h"
#include "shoal/sys/numa.h"
#include "shoal/sys/process.h"
#include "shoal/sys/resources.h"
#include "shoal/sys/shortage.h"
#include "shoal/sys/socket.h"

namespace shoal::bindings {

void bind_machine(nb::module_& module) {
  module.def("usable_cpus", [] { return sys::usable_cpus(); });
  module.def(
      "room_for_threads",
      [](pid_t pid) {
        const auto limit = sys::nearest_thread_limit(pid);
        return limit ? std::optional(std::pair(limit->room(), limit->text())) : std::nullopt;
      },
      "How many more that process may start under its nearest limit, and that limit in words.");
  module.def("prefer_memory_of", &sys::prefer_memory_of);
  module.def("interfaces", &sys::interfaces);
  module.def("die_with", &sys::die_with);
}

}  // namespace shoal::bindings
