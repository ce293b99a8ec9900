#include "shoal/rpc/environments.h"

#include <utility>

#include "shoal/base/ranges.h"

namespace shoal::rpc {

void Environments::complete(Launch& launch) {
  if (!std::exchange(launch.has_only_changes, false)) latest_ = {};
  const std::array commands{&launch.command, &launch.builder.command, &launch.fork_server.command};
  for (std::size_t index = 0; index < commands.size(); ++index) {
    std::vector<std::string>& environment = commands.at(index)->environment;
    std::map<std::string, std::string>& entries = latest_.at(index);
    for (std::string& entry : environment) {
      const std::size_t equals = entry.find('=');
      if (equals == std::string::npos) {
        entries.erase(entry);
      } else {
        std::string name = entry.substr(0, equals);
        entries.insert_or_assign(std::move(name), std::move(entry));
      }
    }
    environment = transformed(entries, [](const auto& entry) { return entry.second; });
  }
}

}  // namespace shoal::rpc
