#include "shoal/agent/kept_records.h"

#include <algorithm>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/recorder/event.h"

namespace shoal::agent {
namespace {

// Of the entry that has the byte at `place`.
std::size_t entry_start(std::string_view name, std::string_view entries, std::size_t place) {
  if (name.ends_with(".events")) return place - (place % sizeof(recorder::Event));
  return entries.substr(0, place).rfind('\n') + 1;
}

}  // namespace

void KeptRecords::take(const sys::RollingFile::Change& change) {
  const std::string name = change.path.substr(change.path.rfind('/') + 1);
  if (change.bytes.empty()) {
    if (const auto gone = files_.extract(name)) bytes_ -= gone.mapped().end - gone.mapped().start;
    followed_until_.erase(name);
    removed_.push_back(name);
    return;
  }
  const auto [entry, is_new] = files_.try_emplace(name);
  File& file = entry->second;
  if (is_new) file = {.limit = change.limit, .header = change.header, .start = gained_, .end = gained_};
  for (std::string_view rest = change.bytes; !rest.empty();) {
    const std::size_t cut =
        rest.size() > limits::kRecordPiece ? entry_start(name, rest, limits::kRecordPiece) : 0;
    const std::string_view entries = cut > 0 ? rest.substr(0, cut) : rest;
    if (file.blocks.empty() || file.blocks.back().size() + entries.size() > limits::kRecordPiece) {
      if (!file.blocks.empty()) file.blocks.back().shrink_to_fit();
      file.blocks.emplace_back();
    }
    file.blocks.back() += entries;
    rest.remove_prefix(entries.size());
  }
  file.end += change.bytes.size();
  gained_ += change.bytes.size();
  bytes_ += change.bytes.size();
  // The head's copy would have rolled past these.
  while (file.end - file.start - file.blocks.front().size() >= 2 * file.limit) pop_block(file);
}

std::string KeptRecords::pop_block(File& file) {
  std::string block = std::move(file.blocks.front());
  file.blocks.pop_front();
  file.start += block.size();
  bytes_ -= block.size();
  const std::uint64_t still_ahead = file.tail_end - std::min(file.tail_end, file.start);
  if (still_ahead < file.tail.size()) file.tail.erase(0, file.tail.size() - still_ahead);
  return block;
}

void KeptRecords::want_tails(std::string_view start, std::string_view end, std::size_t bytes, Time now) {
  for (auto& [name, file] : files_) {
    if (name.starts_with(start) && name.ends_with(end)) want_tail(name, file, bytes, now);
  }
}

bool KeptRecords::is_followed(const std::string& name, Time now) const {
  if (const Time* until = find_in(followed_until_, name); until != nullptr && now < *until) return true;
  return std::ranges::any_of(being_fetched_, [&](const auto& fetch) { return fetch.second.contains(name); });
}

void KeptRecords::want_tail(const std::string& name, File& file, std::size_t bytes, Time now) {
  // A reader that follows a file would lose its place if a tail came and went.
  if (file.end - file.start <= bytes || is_followed(name, now)) {
    file.wanted = file.end;
    return;
  }
  if (file.tail_end == file.end && file.tail.size() >= bytes) return;
  std::string entries;
  for (auto block = file.blocks.rbegin(); entries.size() < bytes; ++block) entries.insert(0, *block);
  file.tail = entries.substr(entry_start(name, entries, entries.size() - bytes));
  file.tail_end = file.end;
  file.is_tail_due = true;
}

void KeptRecords::set_fetches(const std::vector<Fetch>& fetches, Time now) {
  const auto is_done = [&](std::uint64_t number) {
    return std::ranges::find(fetches, number, &Fetch::number) == fetches.end();
  };
  std::erase_if(fetches_, [&](const OpenFetch& open) { return is_done(open.number); });
  std::erase_if(being_fetched_, [&](const auto& fetch) {
    if (!is_done(fetch.first)) return false;
    for (const std::string& name : fetch.second) followed_until_[name] = now + limits::kFollowing;
    return true;
  });
  for (const Fetch& fetch : fetches) {
    if (fetch.number > last_fetch_) begin(fetch, now);
  }
}

void KeptRecords::begin(const Fetch& fetch, Time now) {
  last_fetch_ = fetch.number;
  std::vector<std::string> names = transformed(
      fetch.workers, [&](rpc::WorkerId worker) { return concat("worker-", worker, fetch.suffix); });
  for (const auto& [name, file] : files_) {
    if (fetch.workers.empty() && name.ends_with(fetch.suffix)) names.push_back(name);
  }
  std::erase_if(followed_until_, [now](const auto& entry) { return entry.second <= now; });
  OpenFetch& open = fetches_.emplace_back(OpenFetch{.number = fetch.number});
  for (const std::string& name : names) {
    if (fetch.tail_bytes == 0) being_fetched_[fetch.number].insert(name);
    File* file = find_in(files_, name);
    if (file == nullptr) continue;
    if (fetch.tail_bytes == 0) {
      open.ends.emplace_back(name, file->end);
    } else {
      want_tail(name, *file, fetch.tail_bytes, now);
    }
  }
}

RecordPiece KeptRecords::piece_of(Files::iterator entry, bool with_block) {
  auto& [name, file] = *entry;
  RecordPiece piece{.name = name, .limit = file.limit, .header = file.header};
  if (with_block) piece.bytes = pop_block(file);
  piece.tail = file.tail;
  file.is_tail_due = false;
  if (file.blocks.empty()) files_.erase(entry);
  return piece;
}

// The newest comes first, so that a look at one worker does not wait for a trace of all.
std::optional<ToHead> KeptRecords::next_fetched() {
  if (fetches_.empty()) return std::nullopt;
  for (auto& ends = fetches_.back().ends; !ends.empty(); ends.pop_back()) {
    const auto entry = files_.find(ends.back().first);
    if (entry != files_.end() && entry->second.start < ends.back().second) return piece_of(entry, true);
  }
  const Fetched done{fetches_.back().number};
  fetches_.pop_back();
  return done;
}

std::optional<ToHead> KeptRecords::next(bool all) {
  if (!removed_.empty()) {
    RecordRemoved removed{std::move(removed_.front())};
    removed_.pop_front();
    return removed;
  }
  const auto first_that = [this](const auto& is_due) {
    return std::ranges::find_if(files_, is_due, &Files::value_type::second);
  };
  if (const auto entry = first_that([](const File& file) { return file.is_tail_due; }); entry != files_.end())
    return piece_of(entry, false);
  if (const auto entry = first_that([](const File& file) { return file.start < file.wanted; });
      entry != files_.end())
    return piece_of(entry, true);
  if (auto message = next_fetched()) return message;
  if (files_.empty() || (!all && bytes_ <= limits::kKeptRecordBytes)) return std::nullopt;
  // In turns, so that one worker's flood holds up no other's file.
  auto entry = files_.upper_bound(last_sent_);
  if (entry == files_.end()) entry = files_.begin();
  last_sent_ = entry->first;
  return piece_of(entry, true);
}

}  // namespace shoal::agent
