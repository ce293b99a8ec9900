#pragma once

#include "shoal/agent/control_socket.h"
#include "shoal/agent/fetch_requests.h"
#include "shoal/agent/head_client.h"
#include "shoal/agent/host_supervisor.h"
#include "shoal/agent/snapshot.h"
#include "shoal/agent/usage_log.h"

namespace shoal::agent {

// Reports on what a HostSupervisor runs: it keeps the records and state.json, answers the `shoal` command,
// and speaks up about slow starts and stalls. On any host but the driver's, it reports to the monitor there.
class RunMonitor {
 public:
  explicit RunMonitor(HostSupervisor& host);

  // Takes in questions.
  void read(Time now);
  // Returns when to come again.
  Time act(Time now);
  void watch(sys::Poller& poller) const;

  void on_survey(CallSurveys calls);
  void on_census(rpc::Census census, Time now);
  void set_parent(rpc::HostId parent, sys::Socket socket) {
    head_.value().link().connect(parent, std::move(socket));
  }
  ChildLinks& children() { return children_; }
  RemoteAgents& remotes() { return remotes_; }

  // Whether the run has ended, and every host at or below this one has had its time to say its last.
  [[nodiscard]] bool is_over(Time now) const;
  // Leaves the last state.
  void finish();

 private:
  void serve_clients(Time now);
  void serve_head(Time now);
  void report(HostReport report, Time now);
  void report_routinely(std::uint64_t progress, Time now);
  void save_state_if_due(std::uint64_t progress, Time now);
  void ask_for_survey();
  void ask_for_census();
  void begin_examination(Time now);
  void drain_records();
  void note_usage(Time now);
  void save_state(Time now);
  void watch_for_stall(Time now);
  // Each returns when to come again.
  Time answer_status(Time now);
  Time answer_glance(Time now);
  Time examine(Time now);
  Time tell_head(Time now);
  Time do_housekeeping(Time now);
  Time wait_for_last_words(Time now);

  [[nodiscard]] bool is_state_stale(std::uint64_t progress, Time now) const;
  [[nodiscard]] Time end_of_last_words() const;
  [[nodiscard]] bool can_driver_answer() const;
  [[nodiscard]] TrackedProcesses processes() const;
  [[nodiscard]] std::vector<ProgressNote> progress_notes() const;

  HostSupervisor* host_;
  ChildLinks children_;
  RemoteAgents remotes_;
  std::optional<HeadClient> head_;
  ControlSocket control_;
  FetchRequests fetches_{control_, remotes_};
  StallWatch stalls_;
  StartWatch starts_;
  std::optional<Examination> examination_;
  std::uint64_t examination_asked_ = 0;  // by the head
  std::optional<UsageLog> usage_;
  ServingRecord serving_;
  std::uint64_t serving_changes_ = 0;
  bool awaits_census_ = false;
  Time status_due_ = kNever;
  Time glance_due_ = kNever;
  std::optional<CallSurveys> glanced_calls_;
  Time next_housekeeping_;
  std::uint64_t saved_progress_ = 0;
  Time saved_at_;
  std::size_t saved_bytes_ = 0;
  std::uint64_t saved_deaths_ = 0;
  bool has_death_ = false;  // that is in no report or saved state yet
  Time next_death_report_;
  std::string reported_stages_;
  bool has_given_up_records_ = false;
  bool has_reported_ending_ = false;
  bool has_reported_last_ = false;
  bool has_spoken_of_wait_ = false;
};

}  // namespace shoal::agent
