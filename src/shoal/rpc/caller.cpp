#include "shoal/rpc/caller.h"

#include <algorithm>
#include <unordered_set>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::rpc {
namespace {

using recorder::Kind;
using recorder::Outcome;
using recorder::Topic;

constexpr std::size_t kItemsPerResume = limits::kStreamWindow / 2;
constexpr std::size_t kCallsPerRead = 64;

std::size_t weight_of(const Request& request) {
  if (request.route->kind == CallKind::kTake) return 0;  // it may be what makes room
  const std::size_t ranks = std::max<std::size_t>(1, request.route->targets.size());
  std::size_t weight = request.arguments.size() + (ranks * limits::kBookkeepingPerRank);
  std::unordered_set<const memory::Lease*> counted;
  for (const Blobs& pieces : request.pieces) {
    for (const Blob& piece : pieces) {
      if (!piece.lease() || counted.insert(piece.lease().get()).second) weight += piece.size();
    }
  }
  return weight;
}

bool is_large(std::size_t weight) { return weight >= limits::kMiB; }

bool must_include(const Route& route, WorkerId worker) {
  // With a choice of groups, the sequencer avoids the caller's own.
  return !(route.one_group && route.groups > 1) &&
         std::ranges::find(route.targets, worker, &Target::worker) != route.targets.end();
}

bool fit_in_a_frame(const std::vector<std::shared_ptr<Call>>& inputs) {
  constexpr std::size_t kFraming = 64;  // for each result, at most
  std::size_t bytes = 0;
  for (const auto& input : inputs) {
    for (const Blob& result : input->results()) bytes += kFraming + result.heap_bytes().size();
  }
  return bytes <= limits::kInputBytes;
}

Failure too_many_inputs(const Route& route) {
  return {.text = concat(route.method,
                         "() was not sent: the small results of the futures in its arguments come to over ",
                         limits::kInputBytes / limits::kMiB, " MiB. Pass fewer futures, with more in each.")};
}

}  // namespace

Caller::Blocked::Blocked(Caller& caller, const Call* call) : call_(call) {
  if (std::this_thread::get_id() != caller.main_thread_) return;
  caller_ = &caller;
  recorder::Board& board = caller.recorder_->board();
  before_ = board.waiting_for.load(std::memory_order_relaxed);  // a signal handler may wait inside a wait
  board.waiting_for.store(call != nullptr ? call->id() : 0, std::memory_order_relaxed);
  if (caller.waits_.since != Time{}) return;
  caller.waits_.since = since_ = Clock::now();
  board.waits.store(caller.waits_);
}

Caller::Blocked::~Blocked() {
  if (caller_ == nullptr) return;
  recorder::Recorder& recorder = *caller_->recorder_;
  recorder.board().waiting_for.store(before_, std::memory_order_relaxed);
  if (since_ == Time{}) return;
  const Duration length = Clock::now() - since_;
  caller_->waits_ = {.past = caller_->waits_.past + length};
  recorder.board().waits.store(caller_->waits_);
  if (length < limits::kRecordedWait) return;
  const bool is_one = call_ != nullptr && call_->route_;
  caller_->reactor_->locked([&] {
    recorder.record({.start = recorder.on_runs_clock(since_),
                     .length = length,
                     .id = is_one ? call_->id() : 0,
                     .parent = caller_->uplink_->running(),
                     .outcome = is_one && call_->report() ? Outcome::kRaised : Outcome::kReturned,
                     .topic = Topic::of(Kind::kWait, is_one ? std::string_view(call_->route_->method) : "")});
  });
}

Caller::Caller(Identity self, Reactor& reactor, Uplink& uplink, recorder::Recorder& recorder)
    : origin_(self.origin),
      reactor_(&reactor),
      uplink_(&uplink),
      recorder_(&recorder),
      last_call_(CallId{self.id} << kCallCountBits) {}

Caller::CallPtr Caller::open_call() {
  auto call = std::make_shared<Call>();
  call->id_ = ++last_call_;
  unfinished_.emplace(call->id_, call);
  if (shutdown_) finish(call->id_, {}, shutdown_);
  return call;
}

Call* Caller::unfinished(CallId id) {
  const auto found = unfinished_.find(id);
  return found == unfinished_.end() ? nullptr : found->second.get();
}

std::size_t& Caller::queued_bytes(std::size_t weight) {
  return is_large(weight) ? queued_large_ : queued_small_;
}

bool Caller::has_room(std::size_t weight) const {
  if (is_large(weight)) return queued_large_ == 0 || queued_large_ + weight <= limits::kQueuedLargeBytes;
  return queued_small_ + weight <= limits::kQueuedSmallBytes;
}

bool Caller::wait_for_room(const Request& request, Time deadline) {
  return reactor_->wait_until([this, weight = weight_of(request)] { return has_room(weight); }, deadline);
}

Caller::CallPtr Caller::try_submit(Request& request) {
  const std::size_t weight = weight_of(request);
  const auto submit = [&]() -> CallPtr {
    if (!has_room(weight)) return nullptr;
    CallPtr call = open_call();
    if (request.route->kind == CallKind::kStream) call->stream_ = std::make_unique<Call::Items>();
    if (call->done()) return call;
    if (request.route->kind == CallKind::kTake) call->loan_ = Call::Loan::kOpen;
    call->weight_ = weight;
    queued_bytes(weight) += weight;
    start(call, request);
    return call;
  };
  // To pick the least busy group, the sequencer needs the latest replies.
  const bool picks_a_group = request.route->one_group && request.route->groups != 1;
  // Or a long run of calls would keep the state of those that have ended, and outgrow the cache and the
  // links.
  const bool catches_up = submits_.fetch_add(1, std::memory_order_relaxed) % kCallsPerRead == 0;
  return picks_a_group || catches_up ? reactor_->updated(submit) : reactor_->locked(submit);
}

void Caller::start(const CallPtr& call, Request& request) {
  const CallId parent = uplink_->running();
  const Duration sent = recorder_->on_runs_clock(Clock::now());
  call->route_ = request.route;
  call->parent_ = parent;
  recorder_->record({.start = sent - request.packing,
                     .length = request.packing,
                     .id = call->id_,
                     .parent = parent,
                     .outcome = Outcome::kReturned,
                     .topic = Topic::of(Kind::kSend, request.route->method)});
  if (const auto refusal = refusal_of(*call, request.inputs)) {
    // As if an input failed a moment later, so that the sequencer learns of a lost constructor.
    uplink_->send_up(Submit{.call = call->id_, .parent = parent, .route = request.route, .fed = false});
    uplink_->send_up(Cancel{call->id_});
    finish(call->id_, {}, refusal);
    return;
  }
  if (origin_ != kDriver) note_what_holds_up(*call, *request.route);
  for (const CallPtr& input : request.inputs) {
    if (input->done()) continue;
    input->dependents_.push_back(call->id_);
    ++call->inputs_missing_;
  }
  Submit submit{.call = call->id_,
                .parent = parent,
                .route = std::move(request.route),
                .arguments = std::move(request.arguments),
                .pieces = std::move(request.pieces),
                .fed = call->inputs_missing_ == 0,
                .sent_ns = sent.count(),
                .key = std::move(request.key),
                .count = request.count};
  if (submit.fed) {
    submit.inputs = hand_over(request.inputs, call->id_);
  } else {
    for (const CallPtr& input : request.inputs) {
      submit.sources.push_back(input->id_);
      ++input->users_;
    }
    call->inputs_ = std::move(request.inputs);
    ++unfed_;
  }
  uplink_->send_up(std::move(submit));
}

std::shared_ptr<Report> Caller::refusal_of(const Call& call, const std::vector<CallPtr>& inputs) {
  for (const CallPtr& input : inputs) {
    if (input->report_) return input->report_;
    if (input->loan_ == Call::Loan::kGivenBack) return cancelled_take_;
  }
  return fit_in_a_frame(inputs) ? nullptr : report_of(call.id_, too_many_inputs(*call.route_));
}

void Caller::note_what_holds_up(Call& call, const Route& route) {
  call.needs_own_worker_ = must_include(route, origin_);
  for (const Target& target : route.targets) {
    const auto push = last_push_to_.find(target.worker);
    if (push != last_push_to_.end() && unfinished(push->second) != nullptr)
      call.pushes_ahead_.push_back(push->second);
    if (route.kind == CallKind::kPush) last_push_to_[target.worker] = call.id_;
  }
}

void Caller::feed(Call& call) {
  const std::vector<CallPtr> inputs = std::exchange(call.inputs_, {});
  uplink_->send_up(Feed{.call = call.id_, .inputs = hand_over(inputs, call.id_)});
  for (const CallPtr& input : inputs) drop_user(*input);
  --unfed_;
}

std::vector<Blobs> Caller::hand_over(const std::vector<CallPtr>& inputs, CallId to) {
  for (const CallPtr& input : inputs) {
    if (input->loan_ != Call::Loan::kOpen && input->loan_ != Call::Loan::kFed) continue;
    input->loan_ = Call::Loan::kFed;
    uplink_->send_up(KeepItems{.call = input->id_, .unless_dropped = to});
  }
  return transformed(inputs, &Call::results);
}

void Caller::finish(CallId id, Blobs results, std::shared_ptr<Report> report) {
  // A failure passes down a chain of dependents of any length, so this is a loop and not a recursion.
  Failing failing;
  while (true) {
    if (const auto entry = unfinished_.extract(id)) {
      Call& call = *entry.mapped();
      call.results_ = std::exchange(results, {});
      call.report_ = report;
      keep_quiet(call);
      call.done_.store(true, std::memory_order_release);
      queued_bytes(call.weight_) -= call.weight_;
      let_go_of_inputs(call, failing);
      notify_watchers(call);
      pass_on(call, failing);
    }
    if (failing.empty()) return;
    std::tie(id, report) = std::move(failing.back());
    failing.pop_back();
  }
}

void Caller::let_go_of_inputs(Call& call, Failing& failing) {
  if (call.inputs_.empty()) return;
  --unfed_;
  for (const CallPtr& input : std::exchange(call.inputs_, {})) {
    drop_user(*input);
    if (input->loan_ == Call::Loan::kGivenBack) failing.emplace_back(input->id_, cancelled_take_);
  }
}

void Caller::pass_on(Call& call, Failing& failing) {
  const std::shared_ptr<Report>& report = call.report_;
  for (const CallId next : std::exchange(call.dependents_, {})) {
    Call* dependent = unfinished(next);
    if (dependent == nullptr || (!report && --dependent->inputs_missing_ > 0)) continue;
    if (auto refusal = report ? report : refusal_of(*dependent, dependent->inputs_)) {
      // No rank can have started it, so this cancel always works.
      uplink_->send_up(Cancel{next});
      failing.emplace_back(next, std::move(refusal));
    } else {
      feed(*dependent);
    }
  }
}

void Caller::on(Finished message) { finish(message.call, std::move(message.results), nullptr); }

void Caller::on(Failed message) {
  Call* call = unfinished(message.call);
  if (call == nullptr) return;
  call->started_ = message.started;
  call->loan_ = Call::Loan::kNone;
  finish(message.call, {}, report_of(message.call, std::move(message.failure)));
}

void Caller::on(FailedAlike message) {
  const auto found = reports_.find(message.call);
  if (found == reports_.end()) return;
  if (const auto report = found->second.lock()) report->set_text(std::move(message.text));
}

std::shared_ptr<Report> Caller::report_of(CallId call, Failure failure) {
  const WorkerId worker = failure.ends_worker;
  if (const auto known = worker_reports_.find(worker); known != worker_reports_.end()) {
    if (auto shared = known->second.lock()) return shared;
    failure.printed = true;
  }
  auto report = std::make_shared<Report>(call, std::move(failure));
  if (worker != kDriver) worker_reports_[worker] = report;
  if (reports_.size() >= reports_to_sweep_at_) {
    std::erase_if(reports_, [](const auto& old) { return old.second.expired(); });
    reports_to_sweep_at_ = 2 * reports_.size();
  }
  reports_.emplace(call, report);
  return report;
}

void Caller::shut_down(const Failure& reason) {
  if (!shutdown_) shutdown_ = report_of(0, reason);
  while (!unfinished_.empty()) {
    unfinished_.begin()->second->started_ = true;  // for all that is known here
    finish(unfinished_.begin()->first, {}, shutdown_);
  }
  for (const auto& [call, weak] : reports_) {
    if (const auto report = weak.lock()) report->print_if_unread();
  }
}

std::shared_ptr<Report> Caller::held_report(CallId call, WorkerId ends_worker) const {
  if (const auto found = worker_reports_.find(ends_worker); found != worker_reports_.end())
    return found->second.lock();
  const auto found = reports_.find(call);
  return found == reports_.end() ? nullptr : found->second.lock();
}

Failure Caller::read(Report& report) {
  Failure failure = report.failure();
  report.seen_.store(true);
  if (!report.handled_.exchange(true)) {
    reactor_->locked(
        [&] { uplink_->send_up(ErrorRead{.call = report.call_, .ends_worker = failure.ends_worker}); });
  }
  return failure;
}

void Caller::abandon(const Call& call, bool forgives) {
  reactor_->locked([&] { send_abandon(call, forgives); });
}

void Caller::send_abandon(const Call& call, bool forgives) {
  if (call.done() && !(forgives && call.report_)) return;
  uplink_->send_up(Abandon{.call = call.id_, .forgives = forgives});
  // It may have had its failure from an input. A worker's end may have failed other calls too.
  if (call.done() && call.report_->failure_.ends_worker == kDriver && !call.report_->handled_.exchange(true))
    uplink_->send_up(ErrorRead{.call = call.report_->call_});
}

void Caller::hush(Call& call) {
  reactor_->locked([&] {
    call.is_hushed_ = true;
    keep_quiet(call);
  });
}

void Caller::keep_quiet(const Call& call) {
  Report* report = call.report_.get();
  if (call.is_hushed_ && report != nullptr && report->call_ == call.id_ &&
      report->cause() == Failure::Cause::kRaised)
    report->seen_.store(true);
}

void Caller::tell(ToSequencer message) {
  reactor_->locked([&] { uplink_->send_up(std::move(message)); });
}

void Caller::drop_user(Call& take) {
  if (--take.users_ > 0 || give_back(take)) return;
  if (take.loan_ == Call::Loan::kFed) uplink_->send_up(Cancel{take.id_});
}

bool Caller::keep_items(Call& take) {
  const bool is_kept = reactor_->locked([&] {
    if (take.loan_ == Call::Loan::kOpen || take.loan_ == Call::Loan::kFed) {
      take.loan_ = Call::Loan::kKept;
      uplink_->send_up(KeepItems{take.id_});
    }
    return take.loan_ != Call::Loan::kGivenBack;
  });
  // Or they would be taken again if this process died while it used them.
  while (uplink_->has_unsent() && !reactor_->wait_until([this] { return !uplink_->has_unsent(); }, kNever)) {
  }
  return is_kept;
}

bool Caller::give_back(Call& take) {
  if (take.loan_ != Call::Loan::kOpen) return false;
  take.loan_ = Call::Loan::kGivenBack;
  uplink_->send_up(Cancel{take.id_});
  return true;
}

void Caller::let_go(Call& take) {
  reactor_->locked([&] {
    drop_user(take);
    if (take.loan_ == Call::Loan::kGivenBack) finish(take.id_, {}, cancelled_take_);
  });
}

template <class Question>
Caller::CallPtr Caller::ask(Question question) {
  return reactor_->updated([&] {
    CallPtr call = open_call();
    question.call = call->id_;
    if (!call->done()) uplink_->send_up(std::move(question));
    return call;
  });
}

Caller::CallPtr Caller::find_mesh(std::string name) { return ask(FindMesh{.name = std::move(name)}); }

Caller::CallPtr Caller::find_channel(std::string channel) {
  return ask(FindChannel{.channel = std::move(channel)});
}

Caller::CallPtr Caller::count(Count::What what, std::uint32_t of) {
  return ask(Count{.what = what, .of = of});
}

Caller::CallPtr Caller::explain(const Call& call) { return ask(Explain{.about = call.id()}); }

bool Caller::wait(const Call& call, Time deadline) {
  return call.done() ||
         reactor_->wait([this, &call] { return call.done() ? 0 : uplink_->frames_due(call.id_); }, deadline);
}

void Caller::ran_here(CallId id) {
  if (Call* call = unfinished(id)) call->needs_own_worker_ = false;
}

bool Caller::needs_own_worker(const Call& call) {
  if (origin_ == kDriver) return false;
  return reactor_->locked([&] {
    std::unordered_set<const Call*> seen;
    for (std::vector<const Call*> left{&call}; !left.empty();) {
      const Call* next = left.back();
      left.pop_back();
      if (next->needs_own_worker_ && !next->done()) return true;
      for (const CallPtr& input : next->inputs_) {
        if (seen.insert(input.get()).second) left.push_back(input.get());
      }
      for (const CallId id : next->pushes_ahead_) {
        if (const Call* push = unfinished(id); push != nullptr && seen.insert(push).second)
          left.push_back(push);
      }
    }
    return false;
  });
}

bool Caller::has_news(const Call& call) {
  return call.done() || (call.stream_ && (call.stream_->closed || !call.stream_->items.empty()));
}

void Caller::watch(Call& call, std::shared_ptr<Watcher> watcher, std::uint64_t token) {
  reactor_->locked([&] {
    // A watcher that only this call still holds was given up, as by a time-out.
    watches_ -=
        std::erase_if(call.watches_, [](const Call::Watch& old) { return old.watcher.use_count() == 1; });
    call.watches_.push_back({.watcher = std::move(watcher), .token = token});
    ++watches_;
    if (has_news(call)) notify_watchers(call);
  });
}

void Caller::notify_watchers(Call& call) {
  for (const Call::Watch& watch : call.watches_) watch.watcher->notify(watch.token);
  watches_ -= call.watches_.size();
  call.watches_.clear();
}

void Caller::begin_cancel(Call& call, bool running) {
  reactor_->updated([&] { send_cancel(call, running); });
}

void Caller::cancel_if_made_by(Call& call, CallId parent, CallId after) {
  reactor_->locked([&] {
    const bool is_its = call.parent_ == parent || (call.parent_ == 0 && call.id_ > after);
    if (is_its && call.route_ && call.route_->kind == CallKind::kMethod) send_cancel(call, true);
  });
}

void Caller::send_cancel(Call& call, bool running) {
  send_abandon(call, true);
  if (give_back(call)) finish(call.id_, {}, cancelled_take_);
  if (!call.done() && (!std::exchange(call.cancelling_, true) || running))
    uplink_->send_up(Cancel{.call = call.id_, .running = running});
}

bool Caller::was_cancelled(const Call& call) {
  return reactor_->locked([&] {
    return call.loan_ == Call::Loan::kGivenBack ||
           (call.done() && call.report_ && call.report_->cause() == Failure::Cause::kCancelled);
  });
}

bool Caller::wait_for_cancel(const Call& call, Time deadline) {
  return reactor_->wait_until([&call] { return !call.cancelling_ || call.done(); }, deadline);
}

void Caller::on(CancelRefused message) {
  if (Call* call = unfinished(message.call)) call->cancelling_ = false;
}

void Caller::on(Yielded message) {
  Call* call = unfinished(message.call);
  if (call == nullptr || !call->stream_ || call->stream_->closed) return;
  call->stream_->items.push_back(std::move(message.item));
  notify_watchers(*call);
}

bool Caller::wait_for_item(const Call& call, Time deadline) {
  return reactor_->wait_until([&call] { return has_news(call); }, deadline);
}

std::optional<Blob> Caller::take_item(Call& call) {
  return reactor_->locked([&]() -> std::optional<Blob> {
    Call::Items& stream = *call.stream_;
    if (stream.items.empty()) return std::nullopt;
    Blob item = std::move(stream.items.front());
    stream.items.pop_front();
    if (++stream.taken % kItemsPerResume == 0 && !call.done())
      uplink_->send_up(Resume{.call = call.id_, .items = kItemsPerResume});
    return item;
  });
}

void Caller::close_stream(Call& call) {
  reactor_->locked([&] {
    call.stream_->items.clear();
    if (std::exchange(call.stream_->closed, true)) return;
    send_abandon(call, true);
    if (call.done()) return;
    notify_watchers(call);
    uplink_->send_up(Resume{.call = call.id_, .items = 0});
  });
}

Span Caller::begin_span(std::string_view name, std::uint32_t guest, std::uint64_t parent) {
  Span span{.event = {.parent = parent, .topic = Topic::of(Kind::kSpan, name, guest)}};
  reactor_->locked([&] {
    if (parent == 0 && std::this_thread::get_id() == main_thread_) span.event.parent = uplink_->running();
    span.event.id = ++last_span_;
    span.event.start = recorder_->on_runs_clock(Clock::now());
    span.shown = recorder_->begin(span.event);
  });
  return span;
}

void Caller::end_span(Span span, bool raised) {
  span.event.outcome = raised ? Outcome::kRaised : Outcome::kReturned;
  reactor_->locked([&] {
    span.event.length = std::max(Duration::zero(), recorder_->on_runs_clock(Clock::now()) - span.event.start);
    recorder_->end(span.shown, span.event);
  });
}

}  // namespace shoal::rpc
