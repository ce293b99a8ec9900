#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>

#include "shoal/agent/allowance.h"
#include "shoal/base/clock.h"
#include "shoal/base/limits.h"

namespace shoal::agent {

struct LineSource {
  std::string mesh;
  std::uint32_t rank = 0;
  int fd = 1;  // stdout or stderr
  static auto fields(auto& self) { return std::tie(self.mesh, self.rank, self.fd); }
};

// Decides which of the workers' lines are shown. A new line is shown at once. Its repeats, by other ranks or
// straight after itself, are counted and shown as one line later. So is what goes over a mesh's rate.
class Console {
 public:
  // Returns false if the text was dropped.
  using Write = std::function<bool(int fd, std::string_view text)>;

  struct Message {
    enum class Kind : std::uint8_t { kLine, kUnfinished, kOwn, kLeftOut };

    Kind kind = Kind::kLine;
    LineSource source{};
    std::string text{};
    std::uint32_t count = 0;  // of lines that were left out
    static auto fields(auto& self) { return std::tie(self.kind, self.source, self.text, self.count); }
  };

  Console(Write write, bool fold) : write_(std::move(write)), fold_(fold) {}

  // From now on all that is said goes there, for another host's console to take().
  void divert(std::function<void(Message)> elsewhere) { elsewhere_ = std::move(elsewhere); }
  void take(const Message& said, Time now);

  void line(const LineSource& source, std::string_view text, Time now);
  // A line with no end yet, such as a progress bar. Only a mesh's latest is shown, now and then.
  void unfinished(const LineSource& source, std::string_view text, Time now);
  // One of Shoal's own.
  void say(std::string_view text);
  // Shows the counts that are due; all of them for kNever. Returns when to come again.
  Time act(Time now);

 private:
  using Line = std::pair<int, std::string>;

  struct Repeats {
    std::size_t shown = 0;
    std::map<std::uint32_t, std::size_t> said_by;
    std::set<std::uint32_t> folded_ranks;
    std::size_t folded = 0;
  };

  struct Mesh {
    Allowance allowance{limits::kConsoleBurst};
    std::map<Line, Repeats> recent;
    std::deque<std::pair<Time, std::map<Line, Repeats>::iterator>> expiries;
    std::map<std::uint32_t, Line> last_lines;
    std::optional<std::pair<LineSource, std::string>> unfinished;
    std::set<std::uint32_t> dropped_ranks;
    std::size_t dropped = 0;
    Time summary_at = kNever;
  };

  bool is_diverted(Message::Kind kind, const LineSource& source, std::string_view text);
  bool show(Mesh& mesh, const LineSource& source, std::string_view text, Time now);
  static void leave_out(Mesh& mesh, std::uint32_t rank, std::size_t lines, Time now);
  void expire(const std::string& name, Mesh& mesh, Time now);
  void summarise(const std::string& name, Mesh& mesh);

  Write write_;
  std::function<void(Message)> elsewhere_;
  bool fold_;
  std::map<std::string, Mesh> meshes_;
};

}  // namespace shoal::agent
