#include "shoal/rpc/driver.h"

#include <algorithm>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"
#include "shoal/wire/manifest.h"

namespace shoal::rpc {
namespace {

constexpr std::size_t kStartsAtOnce = 256;  // on other hosts, so that they share packets

ToSequencer&& with_manifests(memory::Allocator& allocator, ToSequencer&& message) {
  if (auto* submit = std::get_if<Submit>(&message)) wire::make_manifests(allocator, submit->inputs);
  if (auto* feed = std::get_if<Feed>(&message)) wire::make_manifests(allocator, feed->inputs);
  return std::move(message);
}

}  // namespace

Driver::Driver(sys::Fd agent, sys::Fd stack_file, const Options& options)
    : Driver(std::move(agent), std::move(stack_file), options, recorder::Recorder::create_memory()) {}

Driver::Driver(sys::Fd agent, sys::Fd stack_file, const Options& options, sys::Fd recorder_memory)
    : Node({}, memory::ArenaFile::create(), options.memory_limit, wire::Bell(), recorder_memory),
      host_(options.host),
      sequencer_(*this, options.host),
      local_(*this, reactor(), std::move(agent), allocator().file()) {
  local_.greet(kDriversHost, options.agent, std::move(recorder_memory), std::move(stack_file));
  reactor().start();
}

Driver::~Driver() { close(); }

void Driver::close() {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  reactor().stop();
  reactor().updated([this] {
    for (const WorkerId worker : present_) sequencer_.stop(worker);
    is_closed_ = true;
    if (remote_) remote_->close();
    send_census();
    local_.tell_agent(Goodbye{});
    local_.close({});
    while (!present_.empty()) on_exit(*present_.begin(), {});
    sequencer_.give_up_probes();
    settle();
    caller().shut_down({.cause = Failure::Cause::kStopped, .text = "the cluster was stopped"});
    // Whatever the user still holds of the arena stays valid; the rest need not.
    allocator().trim();
  });
  pool_events_.close();
  sys::flush_stdio();
}

void Driver::add_host(HostAddress who, Duration patience) {
  with_hosts([&](RemoteHosts& hosts) {
    if (!local_.has_agent()) throw Error("this run's agent is gone, so it can take in no more hosts");
    sequencer_.registry().add_host(who.host, who.name);
    hosts.add(std::move(who), patience);
  });
  reactor().wake_background();
}

void Driver::add_child(HostId host, std::uint32_t move, HostSockets sockets) {
  with_hosts([&](RemoteHosts& hosts) {
    if (!local_.has_agent()) return;
    hosts.add_child(host, move, sockets);
    local_.connect_agent(AddChild{host}, std::move(sockets.agent));
  });
}

void Driver::admit_host(HostId host) {
  with_hosts([&](const RemoteHosts& hosts) {
    admitted_.insert(host);
    local_.tell_agent(AddHost{.host = host, .name = hosts.name_of(host)});
    if (!hosts.loss_of(host).empty()) on_lost(host);
  });
}

RemoteHosts& Driver::remote() {
  if (!remote_) {
    if (is_closed_) throw Error("the cluster was stopped");
    remote_.emplace(static_cast<RemoteHosts::Observer&>(*this), host_, allocator().shared_from_this());
  }
  return *remote_;
}

std::vector<WorkerId> Driver::spawn(const std::string& mesh, std::vector<Launch> launches,
                                    const Precondition& precondition) {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  if (is_taken(mesh)) throw BadInput(concat("a mesh named '", mesh, "' is already running"));
  std::vector<WorkerInfo> infos(launches.size());
  for (std::uint32_t rank = 0; rank < infos.size(); ++rank) infos[rank] = {.mesh = mesh, .rank = rank};
  std::vector<WorkerId> workers = start_workers(std::move(infos), std::move(launches), precondition);
  publish(mesh, workers, {});
  return workers;
}

std::vector<WorkerId> Driver::respawn(const std::vector<WorkerId>& workers, std::vector<Launch> launches,
                                      const Precondition& precondition) {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  const auto successor_of = [this](WorkerId worker) {
    const WorkerInfo& old = sequencer_.registry()[worker];
    return WorkerInfo{.mesh = old.mesh, .rank = old.rank, .origin = old.origin};
  };
  return start_workers(reactor().locked([&] { return transformed(workers, successor_of); }),
                       std::move(launches), precondition);
}

std::vector<WorkerId> Driver::extend(const std::pair<std::string, std::vector<std::uint32_t>>& mesh_and_ranks,
                                     std::vector<Launch> launches, const Precondition& precondition) {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  const auto info_of = [&](std::uint32_t rank) {
    return WorkerInfo{.mesh = mesh_and_ranks.first, .rank = rank};
  };
  return start_workers(transformed(mesh_and_ranks.second, info_of), std::move(launches), precondition);
}

std::vector<WorkerId> Driver::start_workers(std::vector<WorkerInfo> infos, std::vector<Launch> launches,
                                            const Precondition& precondition) {
  const auto batch =
      reactor().locked([&] { return held_.begin(precondition, sequencer_.registry(), present_); });
  std::vector<WorkerId> workers;
  try {
    const auto start_next = [&] {
      Launch& launch = launches[workers.size()];
      const HostId host = infos.at(workers.size()).host = launch.host;
      if (!local_.has_agent()) throw Error("this run's agent is gone, so it can start no more workers");
      if (host != kDriversHost && !remote_.value().loss_of(host).empty())
        throw HostLost(concat("host ", remote_->name_of(host), " was lost: ", remote_->loss_of(host)));
      const WorkerId worker = sequencer_.registry().add(std::move(infos.at(workers.size())));
      start_worker(worker, std::move(launch), *batch);
      workers.push_back(worker);
      return host;
    };
    while (workers.size() < launches.size()) {
      // Unsent requests for this host hold descriptors, of which a large mesh would run out.
      while (!reactor().wait_until([this] { return !local_.has_unsent(); }, kNever)) {
      }
      const std::size_t end = std::min(launches.size(), workers.size() + kStartsAtOnce);
      reactor().locked([&] {
        while (start_next() != kDriversHost && workers.size() < end) {
        }
      });
    }
  } catch (const Error&) {
    stop(workers);
    throw;
  }
  return workers;
}

void Driver::start_worker(WorkerId worker, Launch launch, HeldStarts::Batch& batch) {
  const WorkerInfo& info = sequencer_.registry()[worker];
  launch.command.arguments.push_back(std::to_string(worker));
  launch.command.arguments.push_back(std::to_string(info.origin));
  StartWorker order{.worker = worker,
                    .origin = info.origin,
                    .mesh = info.mesh,
                    .rank = info.rank,
                    .launch = std::move(launch),
                    .precondition = batch.add(worker, info.host)};
  if (info.host == kDriversHost) {
    local_.start(std::move(order));
  } else {
    local_.tell_agent(Placed{
        .host = info.host, .worker = worker, .origin = info.origin, .mesh = info.mesh, .rank = info.rank});
    remote_->tell(info.host, order);
  }
  present_.insert(worker);
}

void Driver::publish(const std::string& mesh, std::vector<WorkerId> workers, Blob handle) {
  reactor().locked([&] { sequencer_.registry().publish(mesh, std::move(workers), std::move(handle)); });
}

void Driver::withdraw(const std::string& mesh) {
  reactor().locked([&] { sequencer_.registry().withdraw(mesh); });
}

bool Driver::is_taken(const std::string& mesh) {
  return reactor().updated([&] { return sequencer_.registry().is_taken(mesh); });
}

std::list<OpenChannel> Driver::channels() {
  return reactor().updated([this] { return sequencer_.registry().channels(); });
}

void Driver::publish_census() {
  reactor().updated([this] { send_census(); });
}

sys::Fd Driver::open_journals() {
  auto [ours, theirs] = sys::socket_pair();
  std::vector<sys::Fd> fds;
  fds.push_back(std::move(theirs));
  reactor().locked([&] { local_.tell_agent(SendJournals{}, std::move(fds)); });
  return std::move(ours);
}

std::optional<PoolEvent> Driver::next_pool_event(Time deadline) {
  return pool_events_.pop(deadline, {.kind = PoolEvent::Kind::kTimeout});
}

StopScope Driver::scope_of(const std::vector<WorkerId>& workers, std::uint32_t guest) {
  const std::uint64_t horizon = reactor().updated([this] { return sequencer_.calls().submitted(); });
  return {.horizon = horizon, .workers = {workers.begin(), workers.end()}, .guest = guest};
}

bool Driver::wait_for_calls(const StopScope& scope, Time deadline) {
  // Looking at every call for each reply would take quadratic time.
  std::vector<CallId> left;
  const auto are_over = [&] {
    while (!left.empty() && !sequencer_.calls().is_awaited(left.back(), scope)) left.pop_back();
    if (left.empty()) left = sequencer_.calls().awaited(scope);
    return left.empty();
  };
  return reactor().wait_until(are_over, deadline);
}

Backlog Driver::backlog(const StopScope& scope) {
  return reactor().updated([&] { return sequencer_.inspector().backlog(scope); });
}

std::vector<std::pair<std::string, std::shared_ptr<Report>>> Driver::unread_errors() {
  const auto with_report = [this](const UnreadErrors::Entry& entry) {
    return std::pair(entry.line, caller().held_report(entry.call, entry.ends_worker));
  };
  return reactor().locked([&] { return transformed(sequencer_.unread_errors().list(), with_report); });
}

void Driver::note_closing() {
  publish_census();
  reactor().locked([this] { sequencer_.note_closing(); });
}

void Driver::stop(const std::vector<WorkerId>& workers) {
  reactor().updated([&] {
    for (const WorkerId worker : workers) sequencer_.stop(worker);
  });
}

bool Driver::wait_until_gone(const std::vector<WorkerId>& workers, Time deadline) {
  auto next = workers.begin();  // so that no exit has those before it looked at again
  const auto are_gone = [&] {
    next = std::find_if(next, workers.end(), [this](WorkerId worker) { return present_.contains(worker); });
    return next == workers.end();
  };
  return reactor().wait_until(are_gone, deadline);
}

std::vector<WorkerId> Driver::workers() {
  return reactor().locked([this] { return std::vector(present_.begin(), present_.end()); });
}

void Driver::read_links() { local_.read_links(); }

void Driver::on_frame(WorkerId from, wire::Frame& frame) {
  sequencer_.handle(from, with_manifests(allocator(), wire::decode<ToSequencer>(frame)));
}

// Replies from other hosts do not ring the bell, so a waiter cannot sleep through a count of them.
std::size_t Driver::frames_due(CallId call) { return remote_ ? 1 : sequencer_.replies_due(call); }

void Driver::send_up(ToSequencer message) {
  sequencer_.handle(kDriver, with_manifests(allocator(), std::move(message)));
}

void Driver::send(WorkerId to, FromSequencer message) {
  if (to == kDriver) {
    own_messages_.push_back(std::move(message));
  } else if (present_.contains(to)) {
    // A busy worker finds its next turn soon enough; anything else may be what it is busy waiting for.
    const auto* resume = std::get_if<Resume>(&message);
    const bool can_wait = resume != nullptr && resume->items > 0;
    const wire::Urgency urgency = can_wait ? wire::Urgency::kWhenAwaited : wire::Urgency::kNow;
    if (const HostId host = sequencer_.registry()[to].host; host == kDriversHost) {
      local_.send(to, wire::encode(message), urgency);
    } else {
      remote_->send(host, to, std::move(message), urgency);
    }
  } else if (auto* failed = std::get_if<Failed>(&message);
             failed != nullptr && failed->failure.ends_worker == kDriver) {
    // Its caller is gone, and with it the last chance of a reader.
    Report(failed->call, std::move(failed->failure)).print_if_unread();
  }
}

void Driver::invoke(Invoke call, std::span<const ActiveCall::Rank> ranks, std::vector<Blobs> pieces) {
  Registry& registry = sequencer_.registry();
  FromSequencer each(std::move(call));
  auto& own = std::get<Invoke>(each);
  std::optional<RemoteHosts::Invocation> for_others;
  for (std::size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const HostId host = registry.load_of(ranks[end++].worker).host;
    if (host == kDriversHost) {
      own.call_rank = static_cast<std::uint32_t>(first);
      own.answers = ranks[first].answers;
      if (!pieces.empty()) own.pieces = std::move(pieces[first]);
      local_.send(ranks[first].worker, wire::encode(each), wire::Urgency::kWhenAwaited);
      own.pieces.clear();
      continue;
    }
    while (end < ranks.size() && registry.load_of(ranks[end].worker).host == host) ++end;
    if (!for_others) for_others.emplace(own, !pieces.empty());
    remote_->invoke(host, *for_others, ranks.subspan(first, end - first), first, pieces);
  }
}

bool Driver::settle() {
  // By index, because the caller's answers may bring more.
  for (std::size_t index = 0; index < own_messages_.size(); ++index) {  // NOLINT(modernize-loop-convert)
    FromSequencer next = std::move(own_messages_[index]);
    std::visit(
        [this](auto& message) {
          if constexpr (requires { caller().on(std::move(message)); }) caller().on(std::move(message));
        },
        next);
  }
  own_messages_.clear();
  if (remote_) remote_->flush();
  if (next_tick_ == kNever && sequencer_.wants_ticks()) {
    next_tick_ = Clock::now() + limits::kTick;
    reactor().wake_background();
  }
  return caller().eager() || sequencer_.eager();
}

template <class Message>
void Driver::tell_agent_of(HostId host, const Message& message) {
  if (host == kDriversHost) {
    local_.tell_agent(message);
  } else {
    remote_->tell(host, message);
  }
}

void Driver::probe(CallId call, std::vector<WorkerId> workers) {
  std::map<HostId, Probe> probes;
  for (const WorkerId worker : workers) probes[sequencer_.registry()[worker].host].workers.push_back(worker);
  for (auto& [host, probe] : probes) {
    probe.about = call;
    probes_.emplace(call, host);
    tell_agent_of(host, probe);
  }
}

void Driver::note_probed(HostId host, CallId call) {
  probes_.erase({call, host});
  const auto next = probes_.lower_bound({call, kDriversHost});
  if (next == probes_.end() || next->first != call) sequencer_.on_probed(call);
}

void Driver::end(WorkerId worker, const std::string& reason) {
  tell_agent_of(sequencer_.registry()[worker].host, EndWorker{.worker = worker, .reason = reason});
}

void Driver::kill(WorkerId worker, const std::string& reason) {
  tell_agent_of(sequencer_.registry()[worker].host,
                EndWorker{.worker = worker, .reason = reason, .fault = true});
}

void Driver::watch(sys::Poller& poller) {
  local_.watch(poller);
  if (remote_) remote_->watch(poller);
}

Time Driver::do_background_work(Time now) {
  local_.read_agent();
  if (!local_.has_agent()) sequencer_.give_up_probes();
  if (remote_) remote_->read();
  if (now >= next_tick_) {
    sequencer_.tick();
    next_tick_ = sequencer_.wants_ticks() ? now + limits::kTick : kNever;
  }
  return std::min(next_tick_, allocator().trim_if_due(now));
}

void Driver::on_news_of(HostId host, const FromAgent& news) {
  if (const auto* exited = std::get_if<WorkerExited>(&news)) {
    on_exit(exited->worker, exited->exit);
  } else if (const auto* probed = std::get_if<Probed>(&news)) {
    note_probed(host, probed->about);
  } else if (std::holds_alternative<Leaving>(news)) {
    sequencer_.on_host_leaving(host);
  } else if (const auto* damaged = std::get_if<LoseHost>(&news)) {
    if (remote_) remote_->lose(damaged->host, damaged->description);
  } else {
    send_census();
    if (const auto* question = std::get_if<AskSurvey>(&news))
      local_.tell_agent(Survey{sequencer_.inspector().survey(question->wanted)});
  }
}

void Driver::send_census() { local_.tell_agent(sequencer_.inspector().census()); }

void Driver::on_exit(WorkerId worker, const Exit& exit) {
  if (present_.erase(worker) == 0) return;
  sequencer_.on_exit(worker, exit);
  for (const WorkerId next : held_.on_exit(worker, sequencer_.registry()[worker].host)) {
    if (present_.contains(next)) tell_agent_of(sequencer_.registry()[next].host, Proceed{next});
  }
}

void Driver::on_lost(HostId host) {
  if (!admitted_.contains(host)) return;
  const std::string& why = remote_->loss_of(host);
  const Exit exit{
      .crashed = true, .description = concat("was lost with its host: ", why, "."), .host_lost = true};
  sys::report(concat("host ", remote_->name_of(host), " was lost: ", why, "."));
  local_.tell_agent(LoseHost{.host = host, .description = exit.description});
  sequencer_.on_host_lost(host);
  for (const WorkerId worker : sequencer_.registry().workers_on(host)) on_exit(worker, exit);
  for (const auto& [call, asked] : std::set(probes_)) {
    if (asked == host) note_probed(host, call);
  }
}

}  // namespace shoal::rpc
