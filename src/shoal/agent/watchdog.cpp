#include "shoal/agent/watchdog.h"

#include <algorithm>

#include "shoal/agent/snapshot.h"
#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

using recorder::Phase;

Phase board_phase(const TrackedProcess* process) {
  return process != nullptr ? process->board().activity.load().phase : Phase::kPreparing;
}

constexpr std::size_t kLongestRankList = 80;

std::string progress_of(const std::vector<const StartStage*>& ranks) {
  std::map<std::string, std::vector<std::uint32_t>> ranks_by_doing;
  for (const StartStage* stage : ranks)
    ranks_by_doing[stage->is_ready() ? "ready" : stage->doing].push_back(stage->rank);
  std::string text;
  for (auto& [doing, some] : ranks_by_doing) {
    std::ranges::sort(some);
    const std::string list = rank_list(some);
    const std::string who =
        list.size() <= kLongestRankList ? concat("[", list, "]") : concat(some.size(), " ranks");
    text += concat(text.empty() ? "" : "; ", who, " ", doing);
  }
  return text;
}

}  // namespace

std::vector<ProgressNote> progress_notes_of(const TrackedProcesses& processes) {
  std::vector<ProgressNote> notes;
  notes.reserve(processes.size());
  for (const auto& [worker, process] : processes) {
    const recorder::Activity activity = process->board().activity.load();
    notes.push_back({.worker = worker,
                     .progress = process->progress(),
                     .call = activity.call.id,
                     .waiting_for = process->board().waiting_for.load(),
                     .is_busy = worker != rpc::kDriver && activity.phase != Phase::kIdle,
                     .at_breakpoint = process->board().at_breakpoint.load(),
                     .pid = process->pid()});
  }
  return notes;
}

bool StallWatch::has_stalled(const std::vector<ProgressNote>& notes, Duration patience, Time now,
                             bool repeats) {
  std::map<rpc::WorkerId, LastChange> before = std::exchange(changes_, {});
  for (const ProgressNote& note : notes) {
    const auto known = before.find(note.worker);
    const bool is_same = known != before.end() && known->second.progress == note.progress;
    changes_[note.worker] = is_same ? known->second : LastChange{.progress = note.progress, .since = now};
  }
  bool one_is_stuck = false;
  bool all_are_quiet = notes.size() > 1;
  bool is_news = false;
  for (const ProgressNote& note : notes) {
    // Somebody at a breakpoint knows why the run stands still.
    if (note.at_breakpoint) {
      last_report_ = now;
      return false;
    }
    const LastChange& change = changes_.at(note.worker);
    const bool is_quiet = now - change.since >= patience;
    const auto is_stopped = [&] { return note.pid != 0 && sys::status_of(note.pid).is_stopped(); };
    one_is_stuck = one_is_stuck || (is_quiet && !change.reported && (note.is_busy || is_stopped()));
    all_are_quiet = all_are_quiet && is_quiet;
    is_news = is_news || !change.reported;
  }
  if (!(one_is_stuck || (all_are_quiet && is_news)) || now - last_report_ < patience) return false;
  // This report covers those that stalled a little later too.
  for (auto& [worker, change] : changes_) change.reported = !repeats;
  last_report_ = now;
  return true;
}

std::vector<StartStage> stages_of(const WorkerTable& table, Time now) {
  std::vector<StartStage> stages;
  for (const auto& [worker, child] : table.present()) {
    if (child.is_stopping()) continue;
    StartStage& stage = stages.emplace_back(StartStage{.mesh = child.order().mesh,
                                                       .rank = child.order().rank,
                                                       .age_ns = Duration(now - child.since()).count()});
    if (board_phase(child.process()) >= Phase::kIdle) continue;
    const PhaseOfWorker phase = phase_of(child);
    stage.doing = child.process() == nullptr ? phase.detail : phase.name;
    if (std::string_view(phase.name) == "waiting") stage.doing = concat("waiting ", phase.detail);
  }
  return stages;
}

void StartWatch::act(const std::vector<StartStage>& stages, Console& console, Time now) {
  std::map<std::string, std::vector<const StartStage*>> meshes;
  for (const StartStage& stage : stages) meshes[stage.mesh].push_back(&stage);
  std::erase_if(starts_, [&](const auto& entry) { return !meshes.contains(entry.first); });
  for (const auto& [mesh, ranks] : meshes) {
    Time began = kNever;
    for (const StartStage* stage : ranks) {
      if (!stage->is_ready()) began = std::min(began, now - Duration(stage->age_ns));
    }
    if (began == kNever) {
      if (const auto start = starts_.extract(mesh); start && start.mapped().spoken_of)
        console.say(concat("starting ", mesh, ", ", time_span(now - start.mapped().began), ": ready"));
      continue;
    }
    Start& start = starts_.try_emplace(mesh, Start{.began = began, .next_line = began + limits::kSlowStart})
                       .first->second;
    // A restart may follow a start between two looks.
    if (began > start.began + limits::kHousekeeping && !start.spoken_of)
      start = {.began = began, .next_line = began + limits::kSlowStart};
    if (now < start.next_line) continue;
    console.say(concat("starting ", mesh, ", ", time_span(now - start.began), ": ", progress_of(ranks)));
    start.spoken_of = true;
    start.next_line = now + start.interval;
    start.interval = std::min<Duration>(2 * start.interval, limits::kSlowestProgress);
  }
}

}  // namespace shoal::agent
