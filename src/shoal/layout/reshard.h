#pragma once

#include <deque>
#include <map>
#include <set>
#include <string_view>
#include <unordered_map>

#include "shoal/base/noncopyable.h"
#include "shoal/layout/holdings.h"
#include "shoal/layout/pattern.h"

namespace shoal::layout {

// One rank's part of the plan that fills every target from the sources. Ranks that are given the same
// holdings agree on all that they share, with no word between them.
//
// Tensors are numbered in the order in which the sources first list them, and they move in that order.
class Reshard : NonCopyable {
 public:
  enum class Side : std::uint8_t { kSource, kTarget };

  // One tensor of one target.
  struct Use {
    std::uint32_t tensor;
    std::uint32_t entry;
    const Pattern* pattern;
    std::size_t rotation;  // see Piece::share
  };

  // A shard that a target needs, and that several sources hold.
  struct Replica {
    std::uint64_t key;  // the same on each of them, and never zero
    std::uint32_t entry;
    std::uint32_t shard;
  };

  // Throws BadInput if the holdings are malformed. Whether they fit each other, faults() says.
  Reshard(Holdings holdings, Side side, std::uint32_t index);

  // A line for each tensor that cannot be filled. A source finds those of every target.
  [[nodiscard]] const std::vector<std::string>& faults() const { return faults_; }
  // The tensors that this rank gives or gets, in order, each with its entry in the rank's table.
  [[nodiscard]] std::vector<std::pair<std::uint32_t, std::uint32_t>> own_tensors() const;
  // This source's.
  [[nodiscard]] const std::vector<Replica>& replicas() const { return replicas_; }
  // Each source's samples are pairs of a replica's key and a digest of its elements, 64 bits each. Returns a
  // line about two sources that disagree, or nothing.
  [[nodiscard]] std::string compare(const std::vector<std::string>& samples) const;
  // In the order of their tensors. A source has only those to which it has something to give.
  [[nodiscard]] const std::vector<Use>& uses_of(std::uint32_t target) const { return uses_[target]; }

  [[nodiscard]] const Holdings& holdings() const { return holdings_; }
  [[nodiscard]] std::uint32_t index() const { return index_; }
  // By a search, so it is for messages.
  [[nodiscard]] std::string_view name_of(std::uint32_t tensor) const;
  [[nodiscard]] std::size_t tensors() const { return tensors_.size(); }

 private:
  // Which sources have a tensor, and as which kind: one table's entry, and then the rest. Zero is none.
  struct Arrangement {
    std::uint32_t rest;
    std::uint32_t table;
    std::uint32_t kind;
    auto operator<=>(const Arrangement&) const = default;
  };

  struct Tensor {
    std::uint32_t arrangement = 0;
    std::uint32_t first_table = 0;
    std::int32_t tie = Entry::kNoTie;  // in that table
  };

  // The entries of a target's table that have one kind, and one arrangement in the sources.
  struct Alike {
    std::uint32_t arrangement = 0;
    std::uint32_t kind = 0;
    std::vector<std::pair<std::uint32_t, std::uint32_t>> entries{};  // each with its tensor
    bool is_faulty = false;
  };

  // What targets share while the plan is made, so that each costs little unless it is this rank's peer.
  struct Memo {
    std::map<std::uint32_t, Supply> supplies;            // by arrangement
    std::map<std::uint32_t, std::vector<Alike>> tables;  // by their numbers
  };

  void list_tensors();
  void plan_target(std::uint32_t target, Memo& memo);
  std::vector<Alike> group_entries(const Holding& target);
  void find_replicas(const Memo& memo);
  // For each of the table's memories, the entry by which it is filled, and that one's tensor.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> choose_entries(const Holding& target);
  [[nodiscard]] std::vector<Offer> offers_of(std::uint32_t arrangement) const;
  void note_fault(const std::string& name, const std::string& fault);

  Holdings holdings_;
  Side side_;
  std::uint32_t index_;
  std::unordered_map<std::string_view, std::uint32_t> numbers_;
  std::vector<Tensor> tensors_;
  std::vector<Arrangement> arrangements_;
  std::vector<std::vector<std::uint32_t>> sources_by_table_;
  std::deque<Pattern> patterns_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Replica> replicas_;
  std::vector<std::string> faults_;
  std::set<std::string> faulty_;
};

}  // namespace shoal::layout
