#include "shoal/rpc/driver.h"

#include <algorithm>

#include "shoal/base/text.h"
#include "shoal/sys/console.h"
#include "shoal/wire/shared_memory_link.h"

namespace shoal::rpc {

Driver::Driver(sys::Fd agent, sys::Fd stack_file, const Options& options)
    : Driver(std::move(agent), std::move(stack_file), options, wire::Bell::create_memory(),
             recorder::Recorder::create_memory()) {}

Driver::Driver(sys::Fd agent, sys::Fd stack_file, const Options& options, sys::Fd bell_memory,
               sys::Fd recorder_memory)
    : Node({}, memory::ArenaFile::create(), options.memory_limit, wire::Bell(bell_memory, sys::Event()),
           recorder_memory),
      bell_memory_(std::move(bell_memory)),
      agent_(std::move(agent)),
      sequencer_(*this, options.host) {
  std::vector<sys::Fd> fds;
  fds.push_back(std::move(recorder_memory));
  fds.push_back(std::move(stack_file));
  fds.push_back(agent_event_.fd().duplicate());
  tell_agent(Greet{.options = options.agent}, std::move(fds));
  reactor().start();
}

Driver::~Driver() { close(); }

void Driver::close() {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  reactor().stop();
  reactor().updated([this] {
    for (const auto& [worker, link] : links_) sequencer_.stop(worker);
    tell_agent(Goodbye{});
    agent_.reset();
    lose_all({});
    settle();
    caller().shut_down({.cause = Failure::Cause::kStopped, .text = "the cluster was stopped"});
    // Whatever the user still holds of the arena stays valid; the rest need not.
    pool().trim();
  });
  sys::flush_reports();
}

std::vector<WorkerId> Driver::spawn(const std::string& mesh, std::vector<Launch> launches,
                                    const Precondition& precondition) {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  if (is_taken(mesh)) throw BadInput(concat("a mesh named '", mesh, "' is already running"));
  std::vector<Member> members(launches.size());
  for (std::uint32_t rank = 0; rank < members.size(); ++rank) members[rank] = {.mesh = mesh, .rank = rank};
  std::vector<WorkerId> workers = start_workers(std::move(members), std::move(launches), precondition);
  publish(mesh, workers, {});
  return workers;
}

std::vector<WorkerId> Driver::respawn(const std::vector<WorkerId>& workers, std::vector<Launch> launches,
                                      const Precondition& precondition) {
  const std::scoped_lock one_at_a_time(lifecycle_mutex_);
  std::vector<Member> members;
  reactor().locked([&] {
    for (const WorkerId worker : workers) {
      const Member& old = sequencer_.roster()[worker];
      members.push_back({.mesh = old.mesh, .rank = old.rank, .origin = old.origin});
    }
  });
  return start_workers(std::move(members), std::move(launches), precondition);
}

std::vector<WorkerId> Driver::start_workers(std::vector<Member> members, std::vector<Launch> launches,
                                            const Precondition& precondition) {
  std::vector<WorkerId> workers;
  try {
    for (Launch& launch : launches) {
      // Unsent requests hold descriptors, of which a large mesh would run out.
      while (!reactor().wait([this] { return agent_ && agent_->has_unsent() ? 1U : 0U; }, kNever)) {
      }
      reactor().locked([&] {
        if (!agent_) throw Error("this run's agent is gone, so it can start no more workers");
        const WorkerId worker = sequencer_.roster().add(std::move(members.at(workers.size())));
        start_worker(worker, std::move(launch), precondition);
        workers.push_back(worker);
      });
    }
  } catch (const Error&) {
    stop(workers);
    throw;
  }
  return workers;
}

void Driver::start_worker(WorkerId worker, Launch launch, const Precondition& precondition) {
  std::vector<sys::Fd> fds(static_cast<std::size_t>(WorkerFd::kCount));
  const auto fd = [&fds](WorkerFd which) -> sys::Fd& { return fds[static_cast<std::size_t>(which)]; };
  sys::Event event;
  fd(WorkerFd::kRecorder) = recorder::Recorder::create_memory();
  fd(WorkerFd::kStacks) = recorder::Recorder::create_stack_file();
  fd(WorkerFd::kAgentEvent) = agent_event_.fd().duplicate();
  fd(WorkerFd::kArena) = pool().file()->fd().duplicate();
  fd(WorkerFd::kLink) = wire::SharedMemoryLink::create_memory();
  fd(WorkerFd::kBellMemory) = wire::Bell::create_memory();
  fd(WorkerFd::kBellEvent) = event.fd().duplicate();
  fd(WorkerFd::kDriverBellMemory) = bell_memory_.duplicate();
  fd(WorkerFd::kDriverBellEvent) = reactor().bell().event().fd().duplicate();
  links_.emplace(worker, std::make_shared<wire::SharedMemoryLink>(
                             fd(WorkerFd::kLink), wire::SharedMemoryLink::End::kDriver, worker,
                             wire::Bell(fd(WorkerFd::kBellMemory), std::move(event)), pool().file()));
  const Member& member = sequencer_.roster()[worker];
  launch.command.arguments.push_back(std::to_string(worker));
  launch.command.arguments.push_back(std::to_string(member.origin));
  tell_agent(StartWorker{.worker = worker,
                         .origin = member.origin,
                         .mesh = member.mesh,
                         .rank = member.rank,
                         .launch = std::move(launch),
                         .precondition = precondition},
             std::move(fds));
}

void Driver::publish(const std::string& mesh, std::vector<WorkerId> workers, Blob handle) {
  reactor().locked([&] { sequencer_.roster().publish(mesh, std::move(workers), std::move(handle)); });
}

void Driver::withdraw(const std::string& mesh) {
  reactor().locked([&] { sequencer_.roster().withdraw(mesh); });
}

bool Driver::is_taken(const std::string& mesh) {
  bool taken = false;
  reactor().updated([&] { taken = sequencer_.roster().is_taken(mesh); });
  return taken;
}

void Driver::stop(const std::vector<WorkerId>& workers) {
  reactor().updated([&] {
    for (const WorkerId worker : workers) sequencer_.stop(worker);
  });
}

bool Driver::wait_until_gone(const std::vector<WorkerId>& workers, Time deadline) {
  return reactor().wait(
      [&] {
        return std::ranges::any_of(workers, [this](WorkerId worker) { return links_.contains(worker); }) ? 1U
                                                                                                         : 0U;
      },
      deadline);
}

std::vector<WorkerId> Driver::workers() {
  std::vector<WorkerId> workers;
  reactor().locked([&] {
    for (const auto& [worker, link] : links_) workers.push_back(worker);
  });
  return workers;
}

void Driver::read_links() {
  for (const auto& [worker, link] : links_) read_link(worker, *link);
}

void Driver::read_link(WorkerId worker, wire::Link& link) {
  if (!garbled_.empty() && garbled_.contains(worker)) return;
  try {
    while (link.receive(frame_)) sequencer_.handle(worker, wire::decode<ToSequencer>(frame_));
  } catch (const Error& error) {
    garbled_.insert(worker);
    tell_agent(EndWorker{.worker = worker, .reason = error.what(), .fault = true});
  }
}

void Driver::send_up(ToSequencer message) { sequencer_.handle(kDriver, std::move(message)); }

void Driver::send(WorkerId to, FromSequencer message) {
  if (to == kDriver) {
    own_mail_.push_back(std::move(message));
  } else if (const auto link = links_.find(to); link != links_.end()) {
    // A busy worker finds its next call soon enough; anything else may be what it is busy waiting for.
    const auto* resume = std::get_if<Resume>(&message);
    const bool can_wait = std::holds_alternative<Invoke>(message) || (resume != nullptr && resume->items > 0);
    link->second->send(wire::encode(message), can_wait ? wire::Urgency::kWhenAwaited : wire::Urgency::kNow);
  } else if (auto* failed = std::get_if<Failed>(&message);
             failed != nullptr && failed->failure.ends_worker == kDriver) {
    // Its caller is gone, and with it the last chance of a reader.
    Report(std::move(failed->failure)).print_if_unread();
  }
}

bool Driver::settle() {
  // By index, because the caller's answers may bring more.
  for (std::size_t index = 0; index < own_mail_.size(); ++index) {  // NOLINT(modernize-loop-convert)
    FromSequencer mail = std::move(own_mail_[index]);
    std::visit(
        [this](auto& message) {
          if constexpr (requires { caller().on(std::move(message)); }) caller().on(std::move(message));
        },
        mail);
  }
  own_mail_.clear();
  return caller().eager() || sequencer_.eager();
}

void Driver::probe(CallId call, std::vector<WorkerId> workers) {
  tell_agent(Probe{.subject = call, .workers = std::move(workers)});
}

void Driver::end(WorkerId worker, const std::string& reason) {
  tell_agent(EndWorker{.worker = worker, .reason = reason});
}

void Driver::tell_agent(const ToAgent& message, std::vector<sys::Fd> fds) {
  if (!agent_) return;
  agent_->send(to_packet(message, std::move(fds)));
  if (agent_->has_unsent()) reactor().request_chores();
}

pollfd Driver::watched() {
  return agent_ ? pollfd{.fd = agent_->fd(), .events = agent_->events(), .revents = 0} : Owner::watched();
}

Time Driver::do_chores(Time now) {
  if (agent_) {
    agent_->flush();
    while (const auto packet = agent_->receive()) {
      std::visit([this](const auto& message) { on(message); }, from_packet<FromAgent>(*packet));
    }
    if (agent_->closed()) {
      agent_.reset();
      lose_all({.crashed = true, .story = "was lost with its host's agent, which died."});
    }
  }
  return trim_pool(now);
}

void Driver::on(const AskSurvey& message) { tell_agent(Survey{sequencer_.survey(message.wanted)}); }

void Driver::on(const Probed& message) { sequencer_.on_probed(message.subject); }

void Driver::on(const WorkerExited& message) {
  const auto entry = links_.extract(message.worker);
  if (!entry) return;
  // What it sent before it died still counts.
  read_link(message.worker, *entry.mapped());
  entry.mapped()->close();
  garbled_.erase(message.worker);
  sequencer_.on_exit(message.worker, message.exit);
}

void Driver::lose_all(const Exit& exit) {
  while (!links_.empty()) on(WorkerExited{.worker = links_.begin()->first, .exit = exit});
  sequencer_.give_up_probes();
}

}  // namespace shoal::rpc
