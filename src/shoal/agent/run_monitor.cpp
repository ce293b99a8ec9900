#include "shoal/agent/run_monitor.h"

#include <algorithm>
#include <filesystem>

#include "shoal/base/text.h"
#include "shoal/sys/resources.h"

namespace shoal::agent {

namespace {

// Whatever of it has changed, the head should soon know, since it tells the user of slow starts.
std::string outline_of(const std::vector<StartStage>& stages, std::uint64_t starts_and_ends) {
  std::string outline = concat(starts_and_ends);
  for (const StartStage& stage : stages) outline += concat("\n", stage.doing);
  return outline;
}

}  // namespace

RunMonitor::RunMonitor(HostSupervisor& host)
    : host_(&host), children_(host.console()), remotes_(host.options().folder, host.console(), children_) {
  if (host.number() != rpc::kDriversHost) {
    head_.emplace(host.number(), host.options(), host.console(), children_);
    host.workers().set_clock_offset(std::nullopt);
    return;
  }
  try {
    control_.open(host.options().folder, "agent.socket");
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
  for (const rpc::WorkerId worker : host_->workers().take_deaths()) {
    has_death_ = true;
    if (head_) head_->note_death(worker, now);
  }
  const Time next = std::min({head_ ? kNever : remotes_.read(now), answer_status(now), answer_glance(now),
                              examine(now), do_housekeeping(now), wait_for_last_words(now)});
  for (const rpc::LoseHost& damaged : children_.take_damaged()) host_->tell_driver(damaged);
  if (head_) return std::min({next, tell_head(now), head_->act(now)});
  fetches_.act(now);
  remotes_.flush();
  return next;
}

void RunMonitor::watch(sys::Poller& poller) const {
  control_.watch(poller);
  children_.watch(poller);
  remotes_.watch(poller);
  if (head_) head_->watch(poller);
}

// While records come the head waits on, up to the grace period. The others stay for as long as it does.
Time RunMonitor::end_of_last_words() const {
  const Time ended = host_->ended_at();
  const Time latest = ended + std::max<Duration>(Duration(host_->options().grace_ns), limits::kLastOutput);
  if (head_ && head_->link().notice().is_ending) return latest + limits::kLastOutput;
  Time progress = remotes_.last_words_at();
  if (head_ && !head_->is_done()) progress = head_->link().last_receipt();
  return std::min(latest, std::max(ended, progress) + limits::kLastOutput);
}

Time RunMonitor::wait_for_last_words(Time now) {
  if (!host_->ending()) return kNever;
  remotes_.note_ending();
  if (remotes_.last_words_at() > host_->ended_at() + limits::kLastOutput &&
      !std::exchange(has_spoken_of_wait_, true))
    host_->console().say(concat("collecting the other hosts' logs and records, for ",
                                time_span(Duration(host_->options().grace_ns)), " at most (grace)."));
  return now < end_of_last_words() ? end_of_last_words() : kNever;
}

bool RunMonitor::is_over(Time now) const {
  if (!host_->ending() || !host_->workers().is_over()) return false;
  if (now >= end_of_last_words()) return true;
  if (!head_) return remotes_.is_over();
  return !head_->link().is_connected() || (head_->is_done() && children_.is_empty());
}

void RunMonitor::finish() {
  if (std::error_code ignored; head_) {
    // It holds the run's secret, and its host daemon may have been killed.
    std::filesystem::remove_all(host_->options().folder, ignored);
    return;
  }
  remotes_.say_what_is_missing();
  host_->driver().drain_record();
  save_state(Clock::now());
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
      remotes_.ask(false, now);
      ask_for_census();
      status_due_ = std::min(status_due_, now + limits::kHostReport);
    } else if (question == "glance") {
      // The status and the unfinished calls. Unlike an examination, it touches no worker.
      remotes_.ask(false, now);
      if (glance_due_ == kNever) ask_for_survey();
      glance_due_ = std::min(glance_due_, now + limits::kHostReport);
    } else if (fetches_.take(question, now)) {
      drain_records();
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
  head_->read(now);
  const ParentLink& link = head_->link();
  if (link.notice().is_deep)
    host_->workers().keep_ended(limits::kEndedWorkersInAll / std::max(link.notice().hosts, 1U));
  host_->workers().set_clock_offset(link.clock_offset());
  if (link.ending()) host_->end_run(*link.ending(), now);
  if (const auto loss = head_->link().take_loss()) host_->tell_driver(*loss);
  if (const auto number = head_->take_examination()) {
    examination_asked_ = *number;
    begin_examination(now);
  }
  if (head_->has_new_fetch()) drain_records();
}

Time RunMonitor::tell_head(Time now) {
  // Not only once its workers are gone, which may take longer than the head waits for a quiet host.
  const bool will_go = host_->is_preempted() || host_->ending() || head_->link().notice().is_ending;
  if (will_go && !std::exchange(has_given_up_records_, true)) head_->give_up_records(now);
  if (host_->ending() && !host_->workers().is_over() && !std::exchange(has_reported_ending_, true))
    report({}, now);
  if (host_->ending() && host_->workers().is_over() && !std::exchange(has_reported_last_, true)) {
    head_->give_up_records(now);
    report({}, now);
    head_->say_farewell();
  } else if (const auto number = head_->take_status_question()) {
    drain_records();
    report({.answers = *number}, Clock::now());
  }
  if (!has_death_ || !head_->has_room_for_report()) return kNever;
  if (now < next_death_report_) return next_death_report_;
  // Workers that die together share a report, since each has all of them.
  next_death_report_ = now + limits::kAlikeErrors;
  report({}, now);
  return kNever;
}

void RunMonitor::report(HostReport report, Time now) {
  head_->tell_progress(progress_notes());
  report.stages = stages_of(host_->workers(), now);
  report.is_ending = host_->ending().has_value();
  if (report.answers == 0) {
    report.has_death = std::exchange(has_death_, false);
    reported_stages_ = outline_of(report.stages, host_->workers().changes());
  }
  for (const JsonObject& worker :
       json_of_workers(host_->workers(), report.is_examination ? &*examination_ : nullptr, now))
    report.workers.push_back(worker.text());
  for (const Child& child : host_->workers().ended())
    report.newest = std::max(report.newest, child.order().worker);
  for (const auto& [worker, child] : host_->workers().present())
    report.newest = std::max(report.newest, worker);
  head_->report(std::move(report), now);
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
  remotes_.ask(true, now);
}

Time RunMonitor::examine(Time now) {
  if (!examination_) return kNever;
  if (const Time next = examination_->advance(stack_sources(processes()), now); next != kNever) return next;
  if (const Time due = examination_->began() + limits::kHostReport;
      now < due && !remotes_.have_answered(true))
    return due;
  if (head_) {
    report({.answers = examination_asked_, .is_examination = true}, now);
  } else {
    control_.answer("examine",
                    snapshot(*host_, remotes_, serving_, now, examination_->calls(), &*examination_));
    remotes_.end_examination();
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
    remotes_.do_housekeeping(now);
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
  if (head_) {
    report_routinely(progress, now);
  } else {
    save_state_if_due(progress, now);
    watch_for_stall(now);
  }
  return next_housekeeping_ = now + limits::kHousekeeping;
}

bool RunMonitor::is_state_stale(std::uint64_t progress, Time now) const {
  return progress != saved_progress_ ||
         (now - saved_at_ >= limits::kBusySave &&
          std::ranges::any_of(progress_notes_of(processes()), &ProgressNote::is_busy));
}

void RunMonitor::report_routinely(std::uint64_t progress, Time now) {
  head_->tell_progress(progress_notes());
  const bool has_news =
      reported_stages_ != outline_of(stages_of(host_->workers(), now), host_->workers().changes());
  const bool is_its_turn = head_->take_turn(now);
  if (!(is_its_turn && is_state_stale(progress, now)) && !(has_news && head_->has_room_for_report())) return;
  saved_progress_ = progress;
  saved_at_ = now;
  report({}, now);
  sys::give_back_free_memory();
}

void RunMonitor::save_state_if_due(std::uint64_t progress, Time now) {
  const bool is_urgent = has_death_ || remotes_.deaths() != saved_deaths_;
  const std::chrono::seconds pause(saved_bytes_ /
                                   (is_urgent ? limits::kUrgentStateBytes : limits::kStateBytes));
  if (now < saved_at_ + pause || !is_state_stale(progress, now)) return;
  saved_progress_ = progress;
  save_state(now);
}

void RunMonitor::watch_for_stall(Time now) {
  const Duration patience(host_->options().stall_ns);
  if (patience <= Duration::zero() || host_->ending() ||
      !stalls_.has_stalled(progress_notes(), patience, now, !serving_.is_empty()))
    return;
  // Another process writes the report, since the driver may be what is stuck. With pools or
  // queues it also judges whether a long wait is a stall at all.
  try {
    sys::start_process(host_->options().stall_reporter, {});
  } catch (const Error& error) {
    host_->console().say(concat("this run has stalled, and no report can be made: ", error.what()));
  }
}

void RunMonitor::drain_records() {
  host_->driver().drain_record();
  for (const auto& [worker, process] : host_->workers().processes()) process->drain_record();
}

void RunMonitor::note_usage(Time now) {
  const std::optional<Duration> offset = head_ ? head_->link().clock_offset() : Duration::zero();
  if (!offset || host_->ending()) return;
  if (!usage_) usage_.emplace(host_->options().folder, host_->number(), now);
  usage_->note(head_ ? nullptr : &host_->driver(), host_->workers(), *offset, now);
}

void RunMonitor::save_state(Time now) {
  saved_at_ = now;
  saved_deaths_ = remotes_.deaths();
  has_death_ = false;
  {
    const std::string state = snapshot(*host_, remotes_, serving_, now);
    saved_bytes_ = state.size();
    sys::replace_file(host_->options().folder + "/state.json", state);
  }
  // With a thousand workers that took megabytes, which would stay among the small things made since.
  sys::give_back_free_memory();
}

}  // namespace shoal::agent
