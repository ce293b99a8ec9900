// The agents of other hosts report to the one on the driver's, so that it has the whole run's output, files
// and state, with no shared file system and whatever the driver is doing.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shoal/agent/clock_sync.h"
#include "shoal/agent/console.h"
#include "shoal/agent/watchdog.h"
#include "shoal/base/json.h"
#include "shoal/base/noncopyable.h"
#include "shoal/rpc/agent_messages.h"
#include "shoal/sys/rolling_file.h"
#include "shoal/sys/socket.h"

namespace shoal::agent {

struct Ask {
  std::uint64_t number = 0;
  bool examine = false;
  static auto fields(auto& self) { return std::tie(self.number, self.examine); }
};

struct HostReport {
  std::uint64_t answers = 0;  // the number of an Ask; zero if nobody asked
  bool is_examination = false;
  std::vector<std::string> workers{};  // as JSON
  std::vector<ProgressNote> notes{};
  std::vector<StartStage> stages{};
  rpc::WorkerId newest = 0;
  static auto fields(auto& self) {
    return std::tie(self.answers, self.is_examination, self.workers, self.notes, self.stages, self.newest);
  }
};

struct AskTime {};

struct TellTime {
  std::int64_t nanoseconds = 0;
  static auto fields(auto& self) { return std::tie(self.nanoseconds); }
};

using FromHead = std::variant<Ask, TellTime>;
using ToHead = std::variant<Console::Message, sys::RollingFile::Change, HostReport, AskTime>;

// At the driver's host.
class RemoteAgents {
 public:
  RemoteAgents(std::string folder, Console& console) : folder_(std::move(folder)), console_(&console) {}

  void add(rpc::HostId host, std::string name, Time now);
  void connect(rpc::HostId host, sys::Socket socket) { at(host).socket.emplace(std::move(socket)); }
  void expect(rpc::Placed worker);
  void lose(std::size_t host, std::string description, Time now);
  // Returns when to come again.
  Time read(Time now);
  void watch(sys::Poller& poller) const;

  void ask(bool examine);
  [[nodiscard]] bool have_answered(bool examine) const;
  [[nodiscard]] bool are_gone() const;
  // Grows with every report.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }
  void add_progress_notes(std::vector<ProgressNote>& notes) const;
  void add_stages(std::vector<StartStage>& stages, Time now) const;
  [[nodiscard]] std::vector<JsonObject> json(bool examined, Time now) const;

 private:
  struct Heard {
    HostReport report{};
    Time at{};
  };

  struct RemoteAgent {
    std::string name;
    std::optional<sys::PacketSocket> socket;
    std::deque<rpc::Placed> expected{};  // and not yet reported
    Heard latest{};
    Heard examination{};
    std::uint64_t answered = 0;
    std::string loss{};
    Time lost_at{};
  };

  void on(RemoteAgent& remote, const Console::Message& message, Time now);
  void on(RemoteAgent& remote, const sys::RollingFile::Change& message, Time now);
  void on(RemoteAgent& remote, HostReport message, Time now);
  static void on(RemoteAgent& remote, AskTime message, Time now);
  [[nodiscard]] bool has_answered(const RemoteAgent& remote, bool examine) const;

  RemoteAgent& at(rpc::HostId host);

  std::string folder_;
  Console* console_;
  std::deque<RemoteAgent> remotes_;
  std::map<std::string, sys::RollingFile> files_;
  std::uint64_t last_status_ = 0;
  std::uint64_t last_examination_ = 0;
  std::uint64_t changes_ = 0;
};

// At any other host. While it lives, the console and every rolling file go to the driver's host.
class HeadClient : NonCopyable {
 public:
  explicit HeadClient(Console& console);
  // Waits limits::kLastOutput at most for what is unsent.
  ~HeadClient();

  // Also keeps the clocks compared.
  std::optional<Ask> next_question();
  [[nodiscard]] std::optional<Duration> clock_offset() const { return clock_.offset(); }
  void connect(rpc::HostId parent, sys::Socket socket);
  void send_if_room(const ToHead& message);
  [[nodiscard]] bool is_gone() const { return parent_ == rpc::kDriversHost && socket_.closed(); }
  void watch(sys::Poller& poller) const { socket_.watch(poller); }

 private:
  sys::PacketSocket socket_{sys::Fd()};
  Console* console_;
  ClockSync clock_;
  std::optional<rpc::HostId> parent_;
};

}  // namespace shoal::agent
