#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "shoal/agent/tree_messages.h"
#include "shoal/sys/rolling_file.h"

namespace shoal::agent {

// What a host's rolling files have gained that the head has not had, and which of it should go next. It is in
// memory, since a host's disk may be full, and is not read once its agent has gone.
class KeptRecords {
 public:
  void take(const sys::RollingFile::Change& change);

  // The last `bytes` of each file whose name has that start and end go ahead of everything else.
  void want_tails(std::string_view start, std::string_view end, std::size_t bytes, Time now);
  // Takes on those that are new, and drops those that are no longer listed.
  void set_fetches(const std::vector<Fetch>& fetches, Time now);
  [[nodiscard]] std::uint64_t last_fetch() const { return last_fetch_; }

  // The next message for the head. With `all`, also of files that nobody has asked for.
  std::optional<ToHead> next(bool all);
  [[nodiscard]] bool is_empty() const { return files_.empty() && removed_.empty(); }

 private:
  // Positions count the bytes that a file has gained.
  struct File {
    std::uint64_t limit = 0;
    std::string header{};
    std::deque<std::string> blocks{};  // of whole entries
    std::uint64_t start = 0;
    std::uint64_t end = 0;
    std::uint64_t wanted = 0;
    std::string tail{};
    std::uint64_t tail_end = 0;
    bool is_tail_due = false;
  };
  using Files = std::map<std::string, File>;

  struct OpenFetch {
    std::uint64_t number = 0;
    std::vector<std::pair<std::string, std::uint64_t>> ends{};  // that files must reach
  };

  void want_tail(const std::string& name, File& file, std::size_t bytes, Time now);
  [[nodiscard]] bool is_followed(const std::string& name, Time now) const;
  void begin(const Fetch& fetch, Time now);
  std::optional<ToHead> next_fetched();
  std::string pop_block(File& file);
  RecordPiece piece_of(Files::iterator entry, bool with_block);

  Files files_;  // those with blocks
  std::size_t bytes_ = 0;
  std::uint64_t gained_ = 0;  // by all files, so that one that is begun again starts past its old positions
  std::deque<std::string> removed_;
  std::vector<OpenFetch> fetches_;
  std::uint64_t last_fetch_ = 0;
  std::map<std::uint64_t, std::set<std::string>> being_fetched_;  // whole, by each fetch that is still listed
  std::map<std::string, Time> followed_until_;                    // after that
  std::string last_sent_;
};

}  // namespace shoal::agent
