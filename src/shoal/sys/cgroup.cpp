#include "shoal/sys/cgroup.h"

#include <sstream>

#include "shoal/base/text.h"
#include "shoal/sys/fd.h"

namespace shoal::sys {

std::vector<Cgroup> cgroups_of(const std::string& controller, const std::string& root) {
  std::vector<Cgroup> groups;
  std::istringstream lines(read_file(root + "/proc/self/cgroup").value_or(""));
  for (std::string line; std::getline(lines, line);) {
    const bool unified = line.starts_with("0::");
    const std::size_t first = line.find(':') + 1;
    const std::size_t last = line.find(':', first);
    // As in "4:cpu,cpuacct:/job". Each controller's name is a link to the folder that they share.
    const std::string controllers = concat(",", line.substr(first, last - first), ",");
    if (!unified && controllers.find(concat(",", controller, ",")) == std::string::npos) continue;
    const std::string mount = concat(root, "/sys/fs/cgroup", unified ? "" : concat("/", controller));
    for (std::string group = line.substr(last + 1);;) {
      groups.push_back({.folder = mount + group, .unified = unified});
      const std::size_t slash = group.rfind('/');
      if (slash == std::string::npos) break;
      group.resize(slash);
    }
  }
  return groups;
}

std::optional<std::uint64_t> number_in(const std::string& path, const std::string& key) {
  const std::string text = concat("\n", read_file(path).value_or(""));
  const std::size_t line = text.find(concat("\n", key));
  std::uint64_t number = 0;
  if (line == std::string::npos || !(std::istringstream(text.substr(line + 1 + key.size())) >> number))
    return {};
  return number;
}

}  // namespace shoal::sys
