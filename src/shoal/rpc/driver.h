#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/rpc/agent_messages.h"
#include "shoal/rpc/node.h"
#include "shoal/rpc/sequencer.h"
#include "shoal/wire/link.h"

namespace shoal::rpc {

// The driver's side of a run: the sequencer, a link to every worker, and the agent. Thread-safe.
class Driver final : public Node, private Sequencer::Outbox {
 public:
  struct Options {
    std::string host;
    AgentOptions agent;
    std::uint64_t memory_limit = limits::kRegionBytes;
  };

  // `agent` is a Unix stream socket with a new agent at its other end.
  Driver(sys::Fd agent, sys::Fd stack_file, const Options& options);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() override;

  // Starts a worker for each launch and does not wait for them. Each gets its Identity as two last
  // arguments. Throws BadInput if the name is taken.
  std::vector<WorkerId> spawn(const std::string& mesh, std::vector<Launch> launches,
                              const Precondition& precondition = {});
  // As spawn(), for workers that take the places of these when their constructor is submitted.
  std::vector<WorkerId> respawn(const std::vector<WorkerId>& workers, std::vector<Launch> launches,
                                const Precondition& precondition);
  // Sets what Caller::find_mesh gives.
  void publish(const std::string& mesh, std::vector<WorkerId> workers, Blob handle);
  void withdraw(const std::string& mesh);
  bool is_taken(const std::string& mesh);

  // These workers take no new calls, and have limits::kStopGrace to finish the rest.
  void stop(const std::vector<WorkerId>& workers);
  bool wait_until_gone(const std::vector<WorkerId>& workers, Time deadline);
  // Those that have not exited.
  std::vector<WorkerId> workers();
  // Fails what is unfinished and lets go of the agent, which kills whatever is left.
  void close();

 private:
  Driver(sys::Fd agent, sys::Fd stack_file, const Options& options, sys::Fd bell_memory,
         sys::Fd recorder_memory);

  void read_links() override;
  bool settle() override;
  Time do_chores(Time now) override;
  pollfd watched() override;
  void send_up(ToSequencer message) override;
  std::size_t frames_due(CallId call) override { return sequencer_.replies_due(call); }
  void send(WorkerId to, FromSequencer message) override;
  void probe(CallId call, std::vector<WorkerId> workers) override;
  void end(WorkerId worker, const std::string& reason) override;

  std::vector<WorkerId> start_workers(std::vector<Member> members, std::vector<Launch> launches,
                                      const Precondition& precondition);
  void start_worker(WorkerId worker, Launch launch, const Precondition& precondition);
  void tell_agent(const ToAgent& message, std::vector<sys::Fd> fds = {});
  void read_link(WorkerId worker, wire::Link& link);
  void on(const AskSurvey& message);
  void on(const WorkerExited& message);
  void on(const Probed& message);
  void lose_all(const Exit& exit);

  std::mutex lifecycle_mutex_;  // one spawn or close at a time
  // The rest is under the reactor's lock.
  sys::Fd bell_memory_;
  sys::Event agent_event_;  // raised by a worker whose board needs the agent's eye
  std::optional<sys::PacketSocket> agent_;
  Sequencer sequencer_;
  std::map<WorkerId, std::shared_ptr<wire::Link>> links_;
  std::set<WorkerId> garbled_;  // workers being killed for what they sent
  // The sequencer's messages to this process's own caller, who may answer them.
  std::vector<FromSequencer> own_mail_;
  wire::Frame frame_;
};

}  // namespace shoal::rpc
