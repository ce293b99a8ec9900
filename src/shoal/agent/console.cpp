#include "shoal/agent/console.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

std::string label(const std::string& mesh, const std::set<std::uint32_t>& ranks) {
  return concat(mesh, "[", rank_list({ranks.begin(), ranks.end()}), "]");
}

std::string prefixed(const std::string& mesh, const std::set<std::uint32_t>& ranks, std::string_view text) {
  return concat(label(mesh, ranks), " | ", printable(text), "\n");
}

}  // namespace

bool Console::is_diverted(Message::Kind kind, const LineSource& source, std::string_view text) {
  if (elsewhere_) elsewhere_({.kind = kind, .source = source, .text = std::string(text)});
  return elsewhere_ != nullptr;
}

void Console::take(const Message& said, Time now) {
  if (said.kind == Message::Kind::kLine) line(said.source, said.text, now);
  if (said.kind == Message::Kind::kUnfinished) unfinished(said.source, said.text, now);
  if (said.kind == Message::Kind::kOwn) say(said.text);
  if (said.kind == Message::Kind::kLeftOut)
    leave_out(meshes_[said.source.mesh], said.source.rank, said.count, now);
}

void Console::line(const LineSource& source, std::string_view text, Time now) {
  if (is_diverted(Message::Kind::kLine, source, text)) return;
  Mesh& mesh = meshes_[source.mesh];
  if (mesh.unfinished && mesh.unfinished->first.rank == source.rank && mesh.unfinished->first.fd == source.fd)
    mesh.unfinished.reset();
  if (!fold_) {
    show(mesh, source, text, now);
    return;
  }
  Line line(source.fd, text);
  const bool follows_itself = std::exchange(mesh.last_lines[source.rank], line) == line;
  auto known = mesh.recent.find(line);
  if (known == mesh.recent.end()) {
    if (!show(mesh, source, text, now)) return;
    known = mesh.recent.emplace(std::move(line), Repeats{}).first;
    known->second.shown = known->second.said_by[source.rank] = 1;
    mesh.expiries.emplace_back(now + limits::kConsoleSummary, known);
    return;
  }
  // A rank's own earlier line, as in a table's rules, is no repeat.
  Repeats& repeats = known->second;
  if (follows_itself || ++repeats.said_by[source.rank] <= repeats.shown) {
    repeats.folded_ranks.insert(source.rank);
    ++repeats.folded;
  } else if (show(mesh, source, text, now)) {
    ++repeats.shown;
  }
}

bool Console::show(Mesh& mesh, const LineSource& source, std::string_view text, Time now) {
  if ((mesh.allowance.has_one(limits::kConsoleRate, now) || !fold_) &&
      write_(source.fd, prefixed(source.mesh, {source.rank}, text))) {
    mesh.allowance.spend();
    return true;
  }
  leave_out(mesh, source.rank, 1, now);
  return false;
}

void Console::leave_out(Mesh& mesh, std::uint32_t rank, std::size_t lines, Time now) {
  mesh.dropped_ranks.insert(rank);
  mesh.dropped += lines;
  mesh.summary_at = std::min(mesh.summary_at, now + limits::kConsoleSummary);
}

void Console::unfinished(const LineSource& source, std::string_view text, Time now) {
  if (is_diverted(Message::Kind::kUnfinished, source, text)) return;
  Mesh& mesh = meshes_[source.mesh];
  mesh.unfinished.emplace(source, text);
  mesh.summary_at = std::min(mesh.summary_at, now + limits::kConsoleSummary);
}

void Console::say(std::string_view text) {
  if (!is_diverted(Message::Kind::kOwn, {}, text))
    write_(STDERR_FILENO, concat("shoal: ", printable(text), "\n"));
}

void Console::expire(const std::string& name, Mesh& mesh, Time now) {
  for (; !mesh.expiries.empty() && mesh.expiries.front().first <= now; mesh.expiries.pop_front()) {
    const auto known = mesh.expiries.front().second;
    const auto& [line, repeats] = *known;
    if (repeats.folded > 0 && !line.second.empty()) {
      const std::string count = repeats.folded > 1 ? concat("  (", repeats.folded, " repeats)") : "";
      write_(line.first, prefixed(name, repeats.folded_ranks, line.second + count));
    }
    mesh.recent.erase(known);
  }
}

void Console::summarise(const std::string& name, Mesh& mesh) {
  if (const auto unfinished = std::exchange(mesh.unfinished, std::nullopt)) {
    const auto& [source, text] = *unfinished;
    write_(source.fd, prefixed(name, {source.rank}, text));
  }
  if (mesh.dropped > 0 &&
      write_(STDERR_FILENO, concat("shoal: ", mesh.dropped, " lines from ", label(name, mesh.dropped_ranks),
                                   " came too fast to show. See `shoal logs`.\n"))) {
    mesh.dropped = 0;
    mesh.dropped_ranks.clear();
  }
}

Time Console::act(Time now) {
  Time next = kNever;
  for (auto entry = meshes_.begin(); entry != meshes_.end();) {
    auto& [name, mesh] = *entry;
    expire(name, mesh, now);
    if (mesh.summary_at <= now) {
      summarise(name, mesh);
      mesh.summary_at = mesh.dropped > 0 && now != kNever ? now + limits::kConsoleSummary : kNever;
    }
    const Time due = std::min(mesh.summary_at, mesh.expiries.empty() ? kNever : mesh.expiries.front().first);
    next = std::min(next, due);
    // By then its allowance is whole again, so there is nothing to remember.
    const auto refill = std::chrono::duration<double>(limits::kConsoleBurst / limits::kConsoleRate);
    entry =
        due == kNever && now - mesh.allowance.refilled() > refill ? meshes_.erase(entry) : std::next(entry);
  }
  return next;
}

}  // namespace shoal::agent
