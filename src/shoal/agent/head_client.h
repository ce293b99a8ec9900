#pragma once

#include <deque>
#include <map>

#include "shoal/agent/allowance.h"
#include "shoal/agent/control_socket.h"
#include "shoal/agent/kept_records.h"
#include "shoal/agent/parent_link.h"
#include "shoal/base/noncopyable.h"

namespace shoal::agent {

// On any host but the driver's: decides what the head is told, and when. While it lives, it takes all that
// goes to the console or to a rolling file.
class HeadClient : NonCopyable {
 public:
  HeadClient(rpc::HostId host, const rpc::AgentOptions& options, Console& console, ChildLinks& children);
  ~HeadClient();

  ParentLink& link() { return link_; }
  [[nodiscard]] const ParentLink& link() const { return link_; }
  void read(Time now);
  // Sends what there is room for. Returns when to come again.
  Time act(Time now);
  void watch(sys::Poller& poller) const;

  // The number of such a question, if a new one has come.
  std::optional<std::uint64_t> take_status_question();
  std::optional<std::uint64_t> take_examination();
  [[nodiscard]] bool has_new_fetch() const;
  // Once a second. True when it is this host's turn to report unasked, as so many do in each second.
  bool take_turn(Time now);
  [[nodiscard]] bool has_room_for_report() const { return link_.has_room(limits::kGatheredBytes); }
  // After the lines and records that are waiting, as far as those have room.
  void report(HostReport report, Time now);
  void tell_progress(std::vector<ProgressNote> notes);
  void note_death(rpc::WorkerId worker, Time now);

  // This host will soon be gone, so it keeps nothing back from now on.
  void give_up_records(Time now);
  // Nothing more will be said, once all that waits has been.
  void say_farewell() { is_leaving_ = true; }
  [[nodiscard]] bool is_done() const { return has_said_farewell_ && link_.is_all_received(); }

 private:
  void hold(Console::Message said);
  void count_left_out();
  void send_waiting(Time now);
  bool send_lines();
  bool send_journals();
  bool send_record();
  [[nodiscard]] std::uint32_t seconds_between_turns() const;
  [[nodiscard]] bool takes_journals() const { return journal_bytes_ < limits::kUnforwardedBytes; }

  rpc::HostId host_;
  bool folds_output_;
  Console* console_;
  ParentLink link_;
  KeptRecords records_;
  std::uint64_t last_status_ = 0;
  std::uint64_t last_examination_ = 0;
  std::uint64_t seconds_ = 0;
  std::size_t sends_ = 0;
  std::string told_progress_;

  std::deque<Console::Message> lines_;
  std::size_t line_bytes_ = 0;
  Allowance line_allowance_{limits::kConsoleBurst};
  std::map<std::pair<std::string, std::uint32_t>, std::uint32_t> left_out_;  // by mesh and rank
  Allowance stderr_allowance_{limits::kStderrTails};
  Time stderr_due_ = kNever;

  ControlSocket journal_socket_;
  std::deque<std::string> journals_;
  std::size_t journal_bytes_ = 0;

  bool keeps_records_ = true;
  bool is_leaving_ = false;
  bool has_said_farewell_ = false;
};

}  // namespace shoal::agent
