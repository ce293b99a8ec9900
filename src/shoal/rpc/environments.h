#pragma once

#include <array>
#include <map>
#include <string>

#include "shoal/rpc/agent_messages.h"

namespace shoal::rpc {

// The environments of a host's latest launch. A mesh's workers have nearly all their variables in common, so
// those cross the network once for each host.
class Environments {
 public:
  // Gives each of the launch's commands its whole environment, in the order of the names.
  void complete(Launch& launch);

 private:
  std::array<std::map<std::string, std::string>, 3> latest_;  // each entry by its name
};

}  // namespace shoal::rpc
