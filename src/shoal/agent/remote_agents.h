#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/agent/child_links.h"
#include "shoal/agent/record_copies.h"
#include "shoal/base/json.h"

namespace shoal::agent {

// At the head: what every other host has said, and what each has been asked.
class RemoteAgents {
 public:
  RemoteAgents(std::string folder, Console& console, ChildLinks& children)
      : console_(&console), children_(&children), copies_(std::move(folder)) {}

  void add(rpc::HostId host, std::string name, Time now);
  void expect(rpc::Placed worker);
  void lose(rpc::HostId host, std::string description, Time now);
  void send_journals_to(sys::Socket driver) { journals_.emplace(std::move(driver)); }

  // Returns when to come again.
  Time read(Time now);
  // Sends the receipts and questions that are due.
  void flush();
  // Once a second.
  void do_housekeeping(Time now);
  void watch(sys::Poller& poller) const;

  void ask(bool examine, Time now);
  [[nodiscard]] bool have_answered(bool examine) const { return (examine ? unexamined_ : unheard_).empty(); }
  void end_examination();

  // Returns its number. `fetch` may have workers of any hosts.
  std::uint64_t fetch(Fetch fetch, Time now);
  [[nodiscard]] bool has_fetched(std::uint64_t number) const { return fetching_.at(number).awaited.empty(); }
  // The hosts whose records are `incomplete`, and those of them whose copies are `unsettled`: they may end in
  // a tail, which the rest will yet replace.
  [[nodiscard]] JsonObject outcome_of_fetch(std::uint64_t number) const;
  void end_fetch(std::uint64_t number);

  void note_ending();
  // When a host whose part of the run is ending was last heard, or the driver took journals that had waited.
  [[nodiscard]] Time last_words_at() const { return last_words_at_; }
  // Those that may have more to say.
  [[nodiscard]] std::size_t present() const { return present_; }
  [[nodiscard]] bool is_over() const { return present_ == 0 && !(journals_ && journals_->has_unsent()); }
  // At the end, on the console.
  void say_what_is_missing() const;

  // The first grows with every report, and the second with each of a death or a loss.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }
  [[nodiscard]] std::uint64_t deaths() const { return deaths_; }
  void add_progress_notes(std::vector<ProgressNote>& notes) const;
  void add_stages(std::vector<StartStage>& stages, Time now) const;
  [[nodiscard]] std::vector<JsonObject> json(bool examined, Time now) const;

 private:
  struct Heard {
    HostReport report{};
    Time at{};
  };

  struct RemoteAgent {
    rpc::HostId number = 0;
    std::optional<std::string> name{};  // its first parcels may come before this
    rpc::HostId parent = rpc::kDriversHost;
    bool is_present = true;
    bool has_said_farewell = false;
    std::uint64_t received = 0;
    Time heard_at{};
    std::deque<rpc::Placed> expected{};  // and not yet reported
    Heard latest{};
    std::optional<Heard> examination{};
    std::vector<ProgressNote> notes{};
    Time asked_at = kNever;  // for a status that it has not given
    std::vector<Fetch> fetches{};
    Time fetching_since{};
    std::string loss{};
    Time lost_at{};
    bool is_dropped = false;
  };

  // A host has it in its receipts until its reader is answered, and so sends no tail of those files
  // meanwhile.
  struct OpenFetch {
    std::set<rpc::HostId> asked{};
    std::set<rpc::HostId> awaited{};
    std::set<rpc::HostId> passed_over{};
  };

  RemoteAgent& at(rpc::HostId host);
  void take(Parcel parcel, Time now);
  void on(RemoteAgent& remote, Hello message, Time now);
  void on(RemoteAgent& remote, const Lines& message, Time now);
  static void on(RemoteAgent& remote, Progress message, Time now);
  void on(RemoteAgent& remote, HostReport message, Time now);
  void on(RemoteAgent& remote, const RecordPiece& message, Time now);
  void on(RemoteAgent& remote, const RecordRemoved& message, Time now);
  void on(RemoteAgent& remote, Fetched message, Time now);
  void on(RemoteAgent& remote, JournalLines message, Time now);
  void on(RemoteAgent& remote, Farewell message, Time now);
  void note_gone(RemoteAgent& remote);
  void give_up_fetches(RemoteAgent& remote);
  void flush_journals(Time now);
  void note_room_for_journals();
  [[nodiscard]] bool owes_fetch(const RemoteAgent& remote) const;
  [[nodiscard]] bool is_silent(const RemoteAgent& remote, bool examined, Time now) const;
  [[nodiscard]] const RemoteAgent* blocker_of(const RemoteAgent& remote, bool examined, Time now) const;
  [[nodiscard]] JsonObject json_of(const RemoteAgent& remote, bool examined, Time now) const;

  Console* console_;
  ChildLinks* children_;
  RecordCopies copies_;
  std::optional<sys::PacketSocket> journals_;
  std::map<rpc::HostId, RemoteAgent> remotes_;
  std::vector<rpc::HostId> hosts_of_workers_;
  std::size_t present_ = 0;
  bool has_dropped_journals_ = false;

  Notice notice_;
  bool is_notice_due_ = false;
  std::set<rpc::HostId> receipts_due_;
  std::set<rpc::HostId> printing_;
  std::set<rpc::HostId> unheard_;
  std::set<rpc::HostId> unexamined_;
  std::uint64_t last_examination_ = 0;
  std::uint64_t last_fetch_ = 0;
  std::map<std::uint64_t, OpenFetch> fetching_;

  std::uint64_t changes_ = 0;
  std::uint64_t deaths_ = 0;
  Time last_words_at_;
};

}  // namespace shoal::agent
