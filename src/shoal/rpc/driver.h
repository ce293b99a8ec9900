#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/rpc/agent_messages.h"
#include "shoal/rpc/held_starts.h"
#include "shoal/rpc/node.h"
#include "shoal/rpc/remote_hosts.h"
#include "shoal/rpc/sequencer.h"

namespace shoal::rpc {

// The driver's side of a run: the sequencer, this host's workers, and the other hosts. Thread-safe.
class Driver final : public Node, private Outbox, private RemoteHosts::Observer {
 public:
  struct Options {
    std::string host;
    AgentOptions agent;
    std::uint64_t memory_limit = limits::kRegionBytes;
  };

  // `agent` is a Unix stream socket with a new agent at its other end.
  Driver(sys::Fd agent, sys::Fd stack_file, const Options& options);
  ~Driver() override;

  // A host is added, given its place, and attached. Nothing is said of it, or of its loss, until it is
  // admitted.
  void add_host(HostAddress who, Duration patience);
  void add_child(HostId host, std::uint32_t move, HostSockets sockets);
  void admit_host(HostId host);
  // Runs `change` on the RemoteHosts.
  template <class Change>
  auto with_hosts(const Change& change) {
    return reactor().locked([&] { return change(remote()); });
  }
  // For those of its functions that need no lock.
  RemoteHosts& hosts() {
    return *with_hosts([](RemoteHosts& hosts) { return &hosts; });
  }

  // Starts a worker for each launch and does not wait for them. Each gets its Identity as two last
  // arguments. Throws BadInput if the name is taken.
  std::vector<WorkerId> spawn(const std::string& mesh, std::vector<Launch> launches,
                              const Precondition& precondition = {});
  // As spawn(), for workers that take the places of these when their constructor is submitted.
  std::vector<WorkerId> respawn(const std::vector<WorkerId>& workers, std::vector<Launch> launches,
                                const Precondition& precondition);
  // As spawn(), for more workers of a mesh that runs. They have these ranks.
  std::vector<WorkerId> extend(const std::pair<std::string, std::vector<std::uint32_t>>& mesh_and_ranks,
                               std::vector<Launch> launches, const Precondition& precondition);
  // Sets what Caller::find_mesh gives.
  void publish(const std::string& mesh, std::vector<WorkerId> workers, Blob handle);
  void withdraw(const std::string& mesh);
  bool is_taken(const std::string& mesh);

  std::list<OpenChannel> channels();

  // Runs `change` on the Sequencer, with the latest replies read.
  template <class Change>
  auto with_sequencer(const Change& change) {
    return reactor().updated([&] { return change(sequencer_); });
  }
  // Tells the agent of the pools and queues. It asks by itself once it knows of one.
  void publish_census();
  // A socket on which come packets of what other hosts' workers log, until the agent ends.
  sys::Fd open_journals();
  // For the supervisor of the run's pools. Nothing once the run has ended.
  std::optional<PoolEvent> next_pool_event(Time deadline);

  // For a stop that begins now.
  StopScope scope_of(const std::vector<WorkerId>& workers, std::uint32_t guest);
  bool wait_for_calls(const StopScope& scope, Time deadline);
  Backlog backlog(const StopScope& scope);
  // Each with its report, if this process can still read that.
  std::vector<std::pair<std::string, std::shared_ptr<Report>>> unread_errors();

  void note_closing();
  // These workers take no new calls, and have limits::kStopGrace to finish the rest.
  void stop(const std::vector<WorkerId>& workers);
  bool wait_until_gone(const std::vector<WorkerId>& workers, Time deadline);
  // Those that have not exited.
  std::vector<WorkerId> workers();
  // Fails what is unfinished and lets go of the agent, which kills whatever is left.
  void close();

 private:
  Driver(sys::Fd agent, sys::Fd stack_file, const Options& options, sys::Fd recorder_memory);

  void read_links() override;
  bool settle() override;
  Time do_background_work(Time now) override;
  void watch(sys::Poller& poller) override;
  void send_up(ToSequencer message) override;
  std::size_t frames_due(CallId call) override;
  void send(WorkerId to, FromSequencer message) override;
  void invoke(Invoke call, std::span<const ActiveCall::Rank> ranks, std::vector<Blobs> pieces) override;
  void probe(CallId call, std::vector<WorkerId> workers) override;
  void end(WorkerId worker, const std::string& reason) override;
  void kill(WorkerId worker, const std::string& reason) override;
  void tell_supervisor(PoolEvent event) override { pool_events_.push(std::move(event)); }

  RemoteHosts& remote();
  std::vector<WorkerId> start_workers(std::vector<WorkerInfo> infos, std::vector<Launch> launches,
                                      const Precondition& precondition);
  void start_worker(WorkerId worker, Launch launch, HeldStarts::Batch& batch);
  template <class Message>
  void tell_agent_of(HostId host, const Message& message);
  void on_frame(WorkerId from, wire::Frame& frame) override;
  void on_results(const RankRow& row, std::span<const Blob> values) override {
    sequencer_.on_results(row, values);
  }
  void on_news(const FromAgent& news) override { on_news_of(kDriversHost, news); }
  void on_news_of(HostId host, const FromAgent& news) override;
  void on_lost(HostId host) override;
  void on_exit(WorkerId worker, const Exit& exit);
  void note_probed(HostId host, CallId call);
  void send_census();

  std::mutex lifecycle_mutex_;  // one spawn or close at a time
  std::string host_;
  // The rest is under the reactor's lock.
  Sequencer sequencer_;
  LocalWorkers local_;
  std::optional<RemoteHosts> remote_;  // from the first of them on
  std::set<HostId> admitted_;
  std::set<WorkerId> present_;
  HeldStarts held_;
  std::set<std::pair<CallId, HostId>> probes_;  // unanswered
  // The sequencer's messages to this process's own caller, who may answer them.
  std::vector<FromSequencer> own_messages_;
  Time next_tick_ = kNever;
  bool is_closed_ = false;

  // The supervisor waits here and not in the reactor, where it would be the one to read the links.
  BlockingQueue<PoolEvent> pool_events_;
};

}  // namespace shoal::rpc
