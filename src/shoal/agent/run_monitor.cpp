#include "shoal/agent/run_monitor.h"

#include <algorithm>
#include <filesystem>

#include "shoal/base/text.h"
#include "shoal/sys/resources.h"

namespace shoal::agent {

RunMonitor::RunMonitor(HostSupervisor& host) : host_(&host), remotes_(host.options().folder, host.console()) {
  if (host.number() != rpc::kDriversHost) {
    head_.emplace(host.console());
    host.workers().set_clock_offset(std::nullopt);
    return;
  }
  try {
    control_.open(host.options().folder);
  } catch (const Error& error) {
    host.console().say(
        concat(error.what(), ". Status and doctor will not work; set SHOAL_RUNS_DIR to a local disk."));
  }
}

void RunMonitor::read(Time now) {
  serve_clients(now);
  if (head_) serve_head(now);
}

Time RunMonitor::act(Time now) {
  const Time next = std::min(
      {remotes_.read(now), answer_status(now), answer_glance(now), examine(now), do_housekeeping(now)});
  const Time last_words = host_->ended_at() + limits::kLastOutput;
  return host_->ending() && now < last_words ? std::min(next, last_words) : next;
}

void RunMonitor::watch(sys::Poller& poller) const {
  control_.watch(poller);
  remotes_.watch(poller);
  if (head_) head_->watch(poller);
}

bool RunMonitor::is_over(Time now) const {
  return host_->ending() && (remotes_.are_gone() || now >= host_->ended_at() + limits::kLastOutput);
}

void RunMonitor::finish() {
  host_->driver().drain_record();
  save_state(Clock::now());
  // It holds the run's secret, and its host daemon may have been killed.
  if (std::error_code ignored; head_) std::filesystem::remove_all(host_->options().folder, ignored);
}

void RunMonitor::on_survey(CallSurveys calls) {
  if (glance_due_ != kNever) glanced_calls_ = calls;
  if (examination_) examination_->set_calls(std::move(calls));
}

void RunMonitor::on_census(rpc::Census census, Time now) {
  awaits_census_ = false;
  if (serving_.update(std::move(census), now)) ++serving_changes_;
}

void RunMonitor::ask_for_census() {
  if (!serving_.is_empty() && !host_->ending() && !std::exchange(awaits_census_, true))
    host_->tell_driver(rpc::AskCensus{});
}

bool RunMonitor::can_driver_answer() const {
  return !host_->ending() && !sys::status_of(host_->driver().pid()).is_stopped();
}

void RunMonitor::serve_clients(Time now) {
  for (const std::string& question : control_.take_questions()) {
    if (question == "examine") {
      begin_examination(now);
    } else if (question == "status") {
      remotes_.ask(false);
      ask_for_census();
      status_due_ = std::min(status_due_, now + limits::kHostReport);
    } else if (question == "glance") {
      // The status and the unfinished calls. Unlike an examination, it touches no worker.
      remotes_.ask(false);
      if (glance_due_ == kNever) ask_for_survey();
      glance_due_ = std::min(glance_due_, now + limits::kHostReport);
    } else {
      if (question == "stop" || question == "kill") host_->stop_driver(question == "kill", now);
      control_.answer(question, snapshot(*host_, remotes_, serving_, Clock::now()));
    }
  }
}

Time RunMonitor::answer_status(Time now) {
  if (status_due_ == kNever) return kNever;
  const bool may_get_census = awaits_census_ && can_driver_answer();
  if (now < status_due_ && (may_get_census || !remotes_.have_answered(false))) return status_due_;
  control_.answer("status", snapshot(*host_, remotes_, serving_, Clock::now()));
  return status_due_ = kNever;
}

Time RunMonitor::answer_glance(Time now) {
  if (glance_due_ == kNever) return kNever;
  const bool may_get_calls = !glanced_calls_ && can_driver_answer();
  if (now < glance_due_ && (may_get_calls || !remotes_.have_answered(false))) return glance_due_;
  drain_records();
  control_.answer("glance",
                  snapshot(*host_, remotes_, serving_, Clock::now(), std::exchange(glanced_calls_, {})));
  return glance_due_ = kNever;
}

void RunMonitor::serve_head(Time now) {
  while (const auto question = head_->next_question()) {
    if (question->examine) {
      examination_asked_ = question->number;
      begin_examination(now);
    } else {
      drain_records();
      report(*question, Clock::now());
    }
  }
  host_->workers().set_clock_offset(head_->clock_offset());
  if (head_->is_gone()) host_->end_run("lost the agent of its driver's host", now);
}

void RunMonitor::report(Ask question, Time now) {
  HostReport report{.answers = question.number,
                    .is_examination = question.examine,
                    .notes = progress_notes(),
                    .stages = stages_of(host_->workers(), now)};
  for (const JsonObject& worker :
       json_of_workers(host_->workers(), question.examine ? &*examination_ : nullptr, now))
    report.workers.push_back(worker.text());
  for (const Child& child : host_->workers().ended())
    report.newest = std::max(report.newest, child.order().worker);
  for (const auto& [worker, child] : host_->workers().present())
    report.newest = std::max(report.newest, worker);
  head_->send_if_room(std::move(report));
}

TrackedProcesses RunMonitor::processes() const {
  TrackedProcesses processes = host_->workers().processes();
  if (!host_->ending() && !head_) processes.emplace(rpc::kDriver, &host_->driver());
  return processes;
}

std::vector<ProgressNote> RunMonitor::progress_notes() const {
  std::vector<ProgressNote> notes = progress_notes_of(processes());
  remotes_.add_progress_notes(notes);
  return notes;
}

void RunMonitor::ask_for_survey() {
  rpc::AskSurvey question;
  for (const ProgressNote& note : progress_notes())
    question.wanted.insert(question.wanted.end(), {note.call, note.waiting_for});
  host_->tell_driver(question);
}

void RunMonitor::begin_examination(Time now) {
  if (examination_) return;
  examination_.emplace(stack_sources(processes()), now);
  if (head_) {
    examination_->set_calls({});
    return;
  }
  ask_for_survey();
  remotes_.ask(true);
}

Time RunMonitor::examine(Time now) {
  if (!examination_) return kNever;
  if (const Time next = examination_->advance(stack_sources(processes()), now); next != kNever) return next;
  if (const Time due = examination_->began() + limits::kHostReport;
      now < due && !remotes_.have_answered(true))
    return due;
  if (head_) {
    report({.number = examination_asked_, .examine = true}, now);
  } else {
    control_.answer("examine",
                    snapshot(*host_, remotes_, serving_, now, examination_->calls(), &*examination_));
  }
  examination_.reset();
  return kNever;
}

Time RunMonitor::do_housekeeping(Time now) {
  if (now < next_housekeeping_) return next_housekeeping_;
  if (!head_) {
    std::vector<StartStage> stages = stages_of(host_->workers(), now);
    remotes_.add_stages(stages, now);
    starts_.act(stages, host_->console(), now);
  }
  drain_records();
  ask_for_census();
  host_->driver().sample_cpu(now);
  std::uint64_t progress = host_->workers().changes() + remotes_.changes() + serving_changes_ +
                           host_->driver().progress() + (host_->ending() ? 2 : 1);
  for (const auto& [worker, process] : host_->workers().processes()) {
    process->sample_cpu(now);
    progress += process->progress();
  }
  note_usage(now);
  if (std::exchange(saved_progress_, progress) != progress ||
      (now - saved_at_ >= limits::kBusySave &&
       std::ranges::any_of(progress_notes_of(processes()), &ProgressNote::is_busy)))
    save_state(now);
  if (host_->options().stall_ns > 0 && !host_->ending() && !head_ &&
      stalls_.has_stalled(progress_notes(), Duration(host_->options().stall_ns), now, !serving_.is_empty())) {
    // Another process writes the report, since the driver may be what is stuck. With pools or
    // queues it also judges whether a long wait is a stall at all.
    try {
      sys::start_process(host_->options().stall_reporter, {});
    } catch (const Error& error) {
      host_->console().say(concat("this run has stalled, and no report can be made: ", error.what()));
    }
  }
  return next_housekeeping_ = now + limits::kHousekeeping;
}

void RunMonitor::drain_records() {
  host_->driver().drain_record();
  for (const auto& [worker, process] : host_->workers().processes()) process->drain_record();
}

void RunMonitor::note_usage(Time now) {
  const std::optional<Duration> offset = head_ ? head_->clock_offset() : Duration::zero();
  if (!offset || host_->ending()) return;
  if (!usage_) usage_.emplace(host_->options().folder, host_->number(), now);
  usage_->note(head_ ? nullptr : &host_->driver(), host_->workers(), *offset, now);
}

void RunMonitor::save_state(Time now) {
  saved_at_ = now;
  if (head_) {
    report({}, now);
  } else {
    sys::replace_file(host_->options().folder + "/state.json", snapshot(*host_, remotes_, serving_, now));
  }
  // With a thousand workers that took megabytes, which would stay among the small things made since.
  sys::give_back_free_memory();
}

}  // namespace shoal::agent
