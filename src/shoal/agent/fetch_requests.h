#pragma once

#include <list>
#include <string>

#include "shoal/agent/control_socket.h"
#include "shoal/agent/remote_agents.h"

namespace shoal::agent {

// Readers' requests for records that are still on other hosts: "fetch SUFFIX TAIL_BYTES [WORKER...]". The
// answer comes when those are in the run's folder, and names the hosts that were passed over.
class FetchRequests {
 public:
  FetchRequests(ControlSocket& control, RemoteAgents& remotes) : control_(&control), remotes_(&remotes) {}

  // False if it is some other question.
  bool take(const std::string& question, Time now);
  // Answers those that are done, and drops those whose readers have gone.
  void act(Time now);

 private:
  struct Request {
    std::string question;
    std::uint64_t number;
    Time next_sign_of_life;
  };

  ControlSocket* control_;
  RemoteAgents* remotes_;
  std::list<Request> open_;
};

}  // namespace shoal::agent
