#include "shoal/agent/watchdog.h"

#include <algorithm>

#include "shoal/agent/snapshot.h"
#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

using recorder::Phase;

Phase board_phase(const Subject* process) {
  return process != nullptr ? process->board().activity.load().phase : Phase::kPreparing;
}

std::string progress_of(const std::vector<const Stage*>& ranks) {
  std::map<std::string, std::vector<std::uint32_t>> ranks_by_doing;
  for (const Stage* stage : ranks)
    ranks_by_doing[stage->is_ready() ? "ready" : stage->doing].push_back(stage->rank);
  std::string text;
  for (auto& [doing, some] : ranks_by_doing) {
    std::ranges::sort(some);
    text += concat(text.empty() ? "" : "; ", "[", rank_list(some), "] ", doing);
  }
  return text;
}

}  // namespace

std::vector<Pulse> pulses_of(const Subjects& subjects) {
  std::vector<Pulse> pulses;
  pulses.reserve(subjects.size());
  for (const auto& [worker, subject] : subjects) {
    const recorder::Activity activity = subject->board().activity.load();
    pulses.push_back({.worker = worker,
                      .progress = subject->progress(),
                      .call = activity.call.id,
                      .waiting_for = subject->board().waiting_for.load(),
                      .is_busy = worker != rpc::kDriver && activity.phase != Phase::kIdle,
                      .at_breakpoint = subject->board().at_breakpoint.load(),
                      .pid = subject->pid()});
  }
  return pulses;
}

bool StallWatch::has_stalled(const std::vector<Pulse>& pulses, Duration patience, Time now) {
  std::map<rpc::WorkerId, Mark> before = std::exchange(marks_, {});
  for (const Pulse& pulse : pulses) {
    const auto known = before.find(pulse.worker);
    const bool is_same = known != before.end() && known->second.progress == pulse.progress;
    marks_[pulse.worker] = is_same ? known->second : Mark{.progress = pulse.progress, .since = now};
  }
  bool one_is_stuck = false;
  bool all_are_quiet = pulses.size() > 1;
  bool is_news = false;
  for (const Pulse& pulse : pulses) {
    // Somebody at a breakpoint knows why the run stands still.
    if (pulse.at_breakpoint) {
      last_report_ = now;
      return false;
    }
    const Mark& mark = marks_.at(pulse.worker);
    const bool is_quiet = now - mark.since >= patience;
    const auto is_stopped = [&] {
      return sys::status_of(pulse.pid).value_or(sys::ProcessStatus{}).is_stopped();
    };
    one_is_stuck = one_is_stuck || (is_quiet && !mark.reported && (pulse.is_busy || is_stopped()));
    all_are_quiet = all_are_quiet && is_quiet;
    is_news = is_news || !mark.reported;
  }
  if (!(one_is_stuck || (all_are_quiet && is_news)) || now - last_report_ < patience) return false;
  // This report covers those that stalled a little later too.
  for (auto& [worker, mark] : marks_) mark.reported = true;
  last_report_ = now;
  return true;
}

std::vector<Stage> stages_of(const Crew& crew, Time now) {
  std::vector<Stage> stages;
  for (const auto& [worker, child] : crew.present()) {
    if (child.is_stopping()) continue;
    Stage& stage = stages.emplace_back(Stage{.mesh = child.order().mesh,
                                             .rank = child.order().rank,
                                             .age_ns = Duration(now - child.since()).count()});
    if (board_phase(child.process()) >= Phase::kIdle) continue;
    const PhaseOfWorker phase = phase_of(child);
    stage.doing = child.process() == nullptr ? phase.detail : phase.name;
    if (std::string_view(phase.name) == "waiting") stage.doing = concat("waiting ", phase.detail);
  }
  return stages;
}

void StartWatch::act(const std::vector<Stage>& stages, Console& console, Time now) {
  std::map<std::string, std::vector<const Stage*>> meshes;
  for (const Stage& stage : stages) meshes[stage.mesh].push_back(&stage);
  std::erase_if(starts_, [&](const auto& entry) { return !meshes.contains(entry.first); });
  for (const auto& [mesh, ranks] : meshes) {
    Time began = kNever;
    for (const Stage* stage : ranks) {
      if (!stage->is_ready()) began = std::min(began, now - Duration(stage->age_ns));
    }
    if (began == kNever) {
      if (const auto start = starts_.extract(mesh); start && start.mapped().spoken_of)
        console.say(concat("starting ", mesh, ", ", time_span(now - start.mapped().began), ": ready"));
      continue;
    }
    Start& start = starts_.try_emplace(mesh, Start{.began = began, .next_line = began + limits::kSlowStart})
                       .first->second;
    // A restart may follow a start between two rounds.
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
