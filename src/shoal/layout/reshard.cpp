#include "shoal/layout/reshard.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <unordered_set>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

bool is_inside(const Box& box, const Sizes& shape) {
  if (box.offset.size() != shape.size() || box.extent.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.offset[axis] > shape[axis] || box.extent[axis] > shape[axis] - box.offset[axis]) return false;
  }
  return true;
}

void validate(const Holdings& holdings) {
  std::vector<std::size_t> kinds_needed;
  for (const Table& table : holdings.tables) {
    std::size_t& needed = kinds_needed.emplace_back();
    for (const Entry& entry : table) {
      needed = std::max(needed, std::size_t{entry.kind} + 1);
      if (entry.tie < Entry::kNoTie || entry.tie >= std::ssize(table))
        throw BadInput("a tie is outside its table");
    }
  }
  for (const auto* side : {&holdings.sources, &holdings.targets}) {
    for (const Holding& holding : *side) {
      const auto is_sound = [](const Kind& kind) {
        return kind.item_size > 0 && std::ranges::all_of(kind.shards, [&kind](const Box& box) {
                 return is_inside(box, kind.shape);
               });
      };
      if (holding.table >= kinds_needed.size() || holding.kinds.size() < kinds_needed[holding.table] ||
          !std::ranges::all_of(holding.kinds, is_sound))
        throw BadInput(concat("the description of ", holding.label, " is damaged"));
    }
  }
}

}  // namespace

Reshard::Reshard(Holdings holdings, Side side, std::uint32_t index)
    : holdings_(std::move(holdings)), side_(side), index_(index), uses_(holdings_.targets.size()) {
  validate(holdings_);
  if (index >= (side == Side::kSource ? holdings_.sources : holdings_.targets).size())
    throw BadInput("a plan is for a rank that is not there");
  list_tensors();
  Memo memo;
  for (std::uint32_t target = 0; target < uses_.size(); ++target) {
    if (side == Side::kSource || target == index) plan_target(target, memo);
  }
  if (side == Side::kSource) find_replicas(memo);
}

void Reshard::list_tensors() {
  arrangements_.resize(1);
  sources_by_table_.resize(holdings_.tables.size());
  std::map<Arrangement, std::uint32_t> known;
  for (std::uint32_t source = 0; source < holdings_.sources.size(); ++source) {
    const std::uint32_t table = holdings_.sources[source].table;
    sources_by_table_[table].push_back(source);
    if (sources_by_table_[table].size() > 1) continue;
    for (const Entry& entry : holdings_.tables[table]) {
      const auto [number, is_new] = numbers_.try_emplace(entry.name, tensors_.size());
      if (is_new) tensors_.push_back({.first_table = table, .tie = entry.tie});
      Tensor& tensor = tensors_[number->second];
      const Arrangement longer{.rest = tensor.arrangement, .table = table, .kind = entry.kind};
      const auto [found, is_first] = known.try_emplace(longer, arrangements_.size());
      if (is_first) arrangements_.push_back(longer);
      tensor.arrangement = found->second;
    }
  }
}

std::vector<Offer> Reshard::offers_of(std::uint32_t arrangement) const {
  std::vector<Offer> offers;
  for (; arrangement != 0; arrangement = arrangements_[arrangement].rest) {
    const Arrangement& link = arrangements_[arrangement];
    for (const std::uint32_t source : sources_by_table_[link.table])
      offers.push_back({.source = source, .kind = &holdings_.sources[source].kinds[link.kind]});
  }
  std::ranges::sort(offers, {}, &Offer::source);
  return offers;
}

std::vector<std::pair<std::uint32_t, std::uint32_t>> Reshard::choose_entries(const Holding& target) {
  const Table& table = holdings_.tables[target.table];
  const auto memory_of = [&table](std::uint32_t entry) {
    return table[entry].tie == Entry::kNoTie ? entry : static_cast<std::uint32_t>(table[entry].tie);
  };
  std::vector<std::pair<std::uint32_t, std::uint32_t>> chosen;
  std::vector<std::optional<std::size_t>> choice_of_memory(table.size());
  for (std::uint32_t entry = 0; entry < table.size(); ++entry) {
    const auto number = numbers_.find(table[entry].name);
    if (number == numbers_.end()) continue;
    std::optional<std::size_t>& choice = choice_of_memory[memory_of(entry)];
    if (!choice) {
      choice = chosen.size();
      chosen.emplace_back(entry, number->second);
      continue;
    }
    const Tensor& first = tensors_[chosen[*choice].second];
    const Tensor& other = tensors_[number->second];
    if (first.first_table == other.first_table && first.tie != other.tie &&
        std::min(first.tie, other.tie) != Entry::kNoTie) {
      note_fault(table[entry].name, concat("is tied to '", table[chosen[*choice].first].name, "' in ",
                                           target.label, ", but not in ", holdings_.source_name));
    }
  }
  for (std::uint32_t entry = 0; entry < table.size(); ++entry) {
    if (!choice_of_memory[memory_of(entry)])
      note_fault(table[entry].name, "is not in " + holdings_.source_name);
  }
  return chosen;
}

std::vector<Reshard::Alike> Reshard::group_entries(const Holding& target) {
  std::vector<Alike> groups;
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::size_t> known;
  for (const auto& [entry, tensor] : choose_entries(target)) {
    const std::pair key(tensors_[tensor].arrangement, holdings_.tables[target.table][entry].kind);
    const auto [place, is_new] = known.try_emplace(key, groups.size());
    if (is_new) groups.push_back({.arrangement = key.first, .kind = key.second});
    groups[place->second].entries.emplace_back(entry, tensor);
  }
  return groups;
}

void Reshard::plan_target(std::uint32_t target, Memo& memo) {
  const Holding& holding = holdings_.targets[target];
  const auto only = side_ == Side::kSource ? std::optional(index_) : std::nullopt;
  const auto [groups, is_new] = memo.tables.try_emplace(holding.table);
  if (is_new) groups->second = group_entries(holding);
  std::map<std::uint32_t, std::string> faults;  // by entry
  std::size_t first_rotation = target;
  for (Alike& alike : groups->second) {
    std::size_t rotation = ++first_rotation;
    if (alike.is_faulty) continue;
    if (!memo.supplies.contains(alike.arrangement))
      memo.supplies.try_emplace(alike.arrangement, holdings_, offers_of(alike.arrangement), only);
    Pattern pattern(holdings_, memo.supplies.at(alike.arrangement), holding, holding.kinds[alike.kind]);
    if (!pattern.fault.empty()) {
      alike.is_faulty = true;
      for (const auto& [entry, tensor] : alike.entries) faults[entry] = pattern.fault;
    }
    if (only && pattern.pieces.empty()) continue;
    const Pattern* kept = &patterns_.emplace_back(std::move(pattern));
    for (const auto& [entry, tensor] : alike.entries)
      uses_[target].push_back({.tensor = tensor, .entry = entry, .pattern = kept, .rotation = rotation++});
  }
  for (const auto& [entry, fault] : faults) note_fault(holdings_.tables[holding.table][entry].name, fault);
  std::ranges::sort(uses_[target], {}, &Use::tensor);
}

void Reshard::note_fault(const std::string& name, const std::string& fault) {
  if (faulty_.insert(name).second) faults_.push_back(concat("'", name, "' ", fault));
}

std::vector<std::pair<std::uint32_t, std::uint32_t>> Reshard::own_tensors() const {
  std::vector<std::pair<std::uint32_t, std::uint32_t>> own;
  if (side_ == Side::kTarget) {
    for (const Use& use : uses_[index_]) own.emplace_back(use.tensor, use.entry);
    return own;
  }
  std::vector<bool> is_given(tensors_.size());
  for (const std::vector<Use>& uses : uses_) {
    for (const Use& use : uses) {
      const auto has_share = [&use](const Piece& piece) { return piece.share(use.rotation).has_value(); };
      if (!is_given[use.tensor]) is_given[use.tensor] = std::ranges::any_of(use.pattern->pieces, has_share);
    }
  }
  const Table& table = holdings_.tables[holdings_.sources[index_].table];
  for (std::uint32_t entry = 0; entry < table.size(); ++entry) {
    if (const std::uint32_t tensor = numbers_.at(table[entry].name); is_given[tensor])
      own.emplace_back(tensor, entry);
  }
  std::ranges::sort(own);
  return own;
}

std::string_view Reshard::name_of(std::uint32_t tensor) const {
  const auto found = std::ranges::find(numbers_, tensor, [](const auto& entry) { return entry.second; });
  if (found == numbers_.end()) throw BadInput("the plan has no such tensor");
  return found->first;
}

void Reshard::find_replicas(const Memo& memo) {
  std::vector<bool> is_needed(tensors_.size());
  for (const auto& [table, groups] : memo.tables) {
    for (const Alike& alike : groups) {
      for (const auto& [entry, tensor] : alike.entries) is_needed[tensor] = true;
    }
  }
  const Holding& own = holdings_.sources[index_];
  const Table& table = holdings_.tables[own.table];
  for (std::uint32_t entry = 0; entry < table.size(); ++entry) {
    const std::uint32_t tensor = numbers_.at(table[entry].name);
    const std::vector<Box>& shards = own.kinds[table[entry].kind].shards;
    for (std::uint32_t shard = 0; is_needed[tensor] && shard < shards.size(); ++shard) {
      const auto& copies = memo.supplies.at(tensors_[tensor].arrangement).copies;
      if (const auto found = copies.find(shards[shard]); found != copies.end() && found->second.size() > 1)
        replicas_.push_back({(std::uint64_t{tensor} << 32U) | found->second.front().place, entry, shard});
    }
  }
}

std::string Reshard::compare(const std::vector<std::string>& samples) const {
  std::unordered_set<std::string_view> seen;
  std::unordered_map<std::uint64_t, std::pair<std::uint64_t, std::size_t>> firsts;  // a digest and its source
  for (std::size_t source = 0; source < samples.size(); ++source) {
    if (!seen.insert(samples[source]).second) continue;
    std::array<std::uint64_t, 2> pair{};
    for (std::size_t at = 0; at + sizeof pair <= samples[source].size(); at += sizeof pair) {
      std::memcpy(pair.data(), &samples[source][at], sizeof pair);
      const auto [digest, first] = firsts.try_emplace(pair[0], pair[1], source).first->second;
      if (digest == pair[1]) continue;
      const auto name =
          std::ranges::find(numbers_, pair[0] >> 32U, [](const auto& any) { return any.second; });
      if (name == numbers_.end()) throw Error("a sender's samples are damaged");
      return concat(holdings_.sources.at(first).label, " and ", holdings_.sources.at(source).label,
                    " give different values for weight '", name->first, "'");
    }
  }
  return "";
}

}  // namespace shoal::layout
