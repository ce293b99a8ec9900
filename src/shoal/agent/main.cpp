#include <exception>
#include <span>
#include <string>

#include "shoal/agent/run_monitor.h"
#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

// A host's supervisor and its monitor. They share one thread, because a worker's death signal follows
// the thread that started it.
class Agent {
 public:
  Agent(sys::PacketSocket socket, pid_t driver, sys::Packet greeting)
      : host_(std::move(socket), driver, greeting), monitor_(host_) {}
  // While the monitor lives: its socket shows that the run is not yet gone.
  ~Agent() {
    host_.kill_descendants();
    host_.console().act(kNever);
  }

  // Returns when the run has ended and its workers are gone.
  void run() {
    for (sys::Poller poller;;) {
      const Time now = Clock::now();
      host_.read(std::bind_front(&Agent::obey, this), now);
      monitor_.read(now);
      const Time next = std::min({host_.act(now), monitor_.act(now), host_.console().act(now)});
      if (monitor_.is_over(now)) break;
      host_.watch(poller);
      monitor_.watch(poller);
      poller.wait(next);
      host_.workers().read_pipes(poller, Clock::now());
    }
    monitor_.finish();
  }

 private:
  void obey(rpc::ToAgent any, std::vector<sys::Fd>& fds) {
    const Time now = Clock::now();
    WorkerTable& workers = host_.workers();
    RemoteAgents& remotes = monitor_.remotes();
    std::visit(
        Overloaded{[](const rpc::Greet&) { throw Error("the driver greeted twice"); },
                   [&](rpc::StartWorker& order) { workers.add(std::move(order), std::move(fds), now); },
                   [&](const rpc::Proceed& order) { workers.proceed(order.worker); },
                   [&](const rpc::EndWorker& order) { workers.end(order, now); },
                   [&](const rpc::Probe& order) { host_.probe(order, now); },
                   [&](const rpc::Goodbye&) { host_.end_run("was ended by its driver", now); },
                   [&](rpc::Survey& survey) { monitor_.on_survey(std::move(survey.calls)); },
                   [&](rpc::Census& census) { monitor_.on_census(std::move(census), now); },
                   [&](const rpc::AddHost& added) { remotes.add(added.host, added.name, now); },
                   [&](const rpc::AddChild& child) {
                     monitor_.children().add(child.host, {std::move(fds.at(0)), child.key});
                   },
                   [&](const rpc::SetParent& move) {
                     monitor_.set_parent(move.host, {std::move(fds.at(0)), move.key});
                   },
                   [&](const rpc::SendJournals&) { remotes.send_journals_to(std::move(fds.at(0))); },
                   [&](const rpc::Placed& placed) { remotes.expect(placed); },
                   [&](const rpc::LoseHost& lost) { remotes.lose(lost.host, lost.description, now); }},
        any);
  }

  HostSupervisor host_;
  RunMonitor monitor_;
};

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
