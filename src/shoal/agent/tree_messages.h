// What agents say to each other. They form a tree whose root, the *head*, is on the driver's host. So that
// one has the whole run's output and state, with no shared file system and whatever the driver is doing.
#pragma once

#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include "shoal/agent/console.h"
#include "shoal/agent/watchdog.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

// From a host to the head, in order and once each.

// The first word after the way to the head has changed.
struct Hello {
  rpc::HostId through = rpc::kDriversHost;  // its parent
  static auto fields(auto& self) { return std::tie(self.through); }
};

struct Lines {
  std::vector<Console::Message> messages{};
  static auto fields(auto& self) { return std::tie(self.messages); }
};

struct Progress {
  std::vector<ProgressNote> notes{};
  static auto fields(auto& self) { return std::tie(self.notes); }
};

struct HostReport {
  std::uint64_t answers = 0;  // the number of a question; zero if nobody asked
  bool is_examination = false;
  bool has_death = false;              // that no earlier one had
  bool is_ending = false;              // the run is, on its host, so all of its records follow
  std::vector<std::string> workers{};  // as JSON
  std::vector<StartStage> stages{};
  rpc::WorkerId newest = 0;
  static auto fields(auto& self) {
    return std::tie(self.answers, self.is_examination, self.has_death, self.is_ending, self.workers,
                    self.stages, self.newest);
  }
};

// Whole entries for the head's copy of a rolling file.
struct RecordPiece {
  std::string name{};
  std::uint64_t limit = 0;
  std::string header{};
  std::string bytes{};  // the next ones
  std::string tail{};   // the latest, which stand in until those before them have come
  static auto fields(auto& self) {
    return std::tie(self.name, self.limit, self.header, self.bytes, self.tail);
  }
};

struct RecordRemoved {
  std::string name{};
  static auto fields(auto& self) { return std::tie(self.name); }
};

struct Fetched {
  std::uint64_t number = 0;
  static auto fields(auto& self) { return std::tie(self.number); }
};

// What workers have logged, for the driver. Only Python reads it.
struct JournalLines {
  std::string bytes{};
  static auto fields(auto& self) { return std::tie(self.bytes); }
};

struct Farewell {};

using ToHead = std::variant<Hello, Lines, Progress, HostReport, RecordPiece, RecordRemoved, Fetched,
                            JournalLines, Farewell>;

// From the head to a host. It is all state, so a later word makes up for a lost one.

// For every host.
struct Notice {
  std::uint32_t hosts = 1;
  std::uint32_t printing_hosts = 0;  // in the last second
  bool is_deep = false;              // some host reports through another, so all keep their records
  bool is_ending = false;
  bool takes_journals = true;
  std::uint64_t status = 0;       // the number of the latest such question
  std::uint64_t examination = 0;  // and of the one that is open
  static auto fields(auto& self) {
    return std::tie(self.hosts, self.printing_hosts, self.is_deep, self.is_ending, self.takes_journals,
                    self.status, self.examination);
  }

  // How much a host may have on its way to the head.
  [[nodiscard]] std::size_t window() const {
    return std::clamp(limits::kBytesToHead / std::max(hosts, 1U), limits::kSmallestWindow,
                      limits::kLargestWindow);
  }
};

// A reader wants records. Answered by Fetched, after them.
struct Fetch {
  std::uint64_t number = 0;
  std::string suffix{};                  // of the files' names
  std::uint64_t tail_bytes = 0;          // if only so much of each one's end is wanted
  std::vector<rpc::WorkerId> workers{};  // none for every such file
  static auto fields(auto& self) { return std::tie(self.number, self.suffix, self.tail_bytes, self.workers); }
};

struct Receipt {
  rpc::HostId host = 0;
  std::uint64_t received = 0;    // the number of its last parcel
  std::vector<Fetch> fetches{};  // all whose readers still wait, oldest first
  bool is_lost = false;          // so its parent lets go of it
  static auto fields(auto& self) { return std::tie(self.host, self.received, self.fetches, self.is_lost); }
};

// Between a parent and its child.

// Hosts on the way pass it on unread. Its own keeps it until the receipt comes.
struct Parcel {
  rpc::HostId host = 0;
  std::uint32_t way = 0;  // grows each time that the way to the head changes
  std::uint64_t number = 0;
  bool is_urgent = false;  // otherwise it may wait for company
  std::string bytes{};     // the packet of a ToHead
  static auto fields(auto& self) {
    return std::tie(self.host, self.way, self.number, self.is_urgent, self.bytes);
  }
};

struct Parcels {
  std::vector<Parcel> parcels{};
  static auto fields(auto& self) { return std::tie(self.parcels); }
};

struct AskTime {};

struct Receipts {
  Notice notice{};
  bool is_for_all = false;  // otherwise it goes only towards the receipts' hosts
  std::vector<Receipt> receipts{};
  static auto fields(auto& self) { return std::tie(self.notice, self.is_for_all, self.receipts); }
};

// A host above has moved, so parcels may have been lost.
struct Resend {};

struct TellTime {
  std::int64_t nanoseconds = 0;  // on the run's clock
  static auto fields(auto& self) { return std::tie(self.nanoseconds); }
};

using ToParent = std::variant<Parcels, AskTime>;
using ToChild = std::variant<Receipts, Resend, TellTime>;

}  // namespace shoal::agent
