#include <exception>
#include <span>
#include <string>

#include "shoal/agent/agent.h"
#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

void serve(sys::PacketSocket socket, pid_t driver) {
  if (auto greeting = socket.receive(kNever)) Agent(std::move(socket), driver, std::move(*greeting)).run();
}

}  // namespace
}  // namespace shoal::agent

int main(int argc, char** argv) {
  const std::span arguments(argv, static_cast<std::size_t>(argc));
  if (arguments.size() != 3) {
    shoal::log("usage: shoal-agent SOCKET_FD DRIVER_PID. A driver starts this itself.");
    return 2;
  }
  try {
    shoal::agent::serve(shoal::sys::PacketSocket(shoal::sys::Fd(std::stoi(arguments[1]))),
                        std::stoi(arguments[2]));
    return 0;
  } catch (const std::exception& error) {
    shoal::log(shoal::concat("the agent failed: ", error.what()));
    return 1;
  }
}
