#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/memory/arena_file.h"
#include "shoal/rpc/agent_messages.h"
#include "shoal/rpc/environments.h"
#include "shoal/rpc/reactor.h"
#include "shoal/wire/shared_memory_link.h"

namespace shoal::rpc {

// This host's agent, and a link to each of its workers: the driver's on its own host, and a relay's on any
// other. All of it runs under the reactor's lock.
class LocalWorkers {
 public:
  class Observer : public Interface {
   public:
    // Throws an Error if the frame makes no sense, and the worker is then ended.
    virtual void on_frame(WorkerId from, wire::Frame& frame) = 0;
    // A worker's exit comes after its last frame.
    virtual void on_news(const FromAgent& news) = 0;
  };

  // `agent` is a Unix stream socket with a new agent at its other end.
  LocalWorkers(Observer& observer, Reactor& reactor, sys::Fd agent, std::shared_ptr<memory::ArenaFile> arena);

  void greet(HostId host, const AgentOptions& options, sys::Fd recorder_memory, sys::Fd stack_file);
  // For AddChild and SetParent.
  template <class Message>
  void connect_agent(Message message, sys::Socket connection) {
    message.key = std::move(connection.key);
    std::vector<sys::Fd> fds;
    fds.push_back(std::move(connection.fd));
    tell_agent(std::move(message), std::move(fds));
  }
  void start(StartWorker order);
  // Does nothing if that worker is gone.
  void send(WorkerId to, const wire::Frame& frame, wire::Urgency urgency);
  void tell_agent(const ToAgent& message, std::vector<sys::Fd> fds = {});

  void read_links();
  // On the background thread.
  void read_agent();
  // Lets go of the agent, which kills whatever is left, and reports every worker as ended.
  void close(const Exit& exit);

  [[nodiscard]] bool has_agent() const { return agent_.has_value(); }
  [[nodiscard]] bool has_unsent() const { return agent_ && agent_->has_unsent(); }
  void watch(sys::Poller& poller) const;

 private:
  void read_link(WorkerId worker, wire::Link& link);
  void on_exit(const WorkerExited& news);

  Observer* observer_;
  Reactor* reactor_;
  std::optional<sys::PacketSocket> agent_;
  std::shared_ptr<memory::ArenaFile> arena_;
  sys::Event agent_event_;  // raised by a worker whose board the agent should read now
  std::map<WorkerId, std::shared_ptr<wire::SharedMemoryLink>> links_;
  std::set<WorkerId> garbled_;  // workers being killed for what they sent
  wire::Frame frame_;
  Environments environments_;
};

}  // namespace shoal::rpc
