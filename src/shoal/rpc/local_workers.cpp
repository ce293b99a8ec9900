#include "shoal/rpc/local_workers.h"

#include "shoal/recorder/recorder.h"

namespace shoal::rpc {

LocalWorkers::LocalWorkers(Observer& observer, Reactor& reactor, sys::Fd agent,
                           std::shared_ptr<memory::ArenaFile> arena)
    : observer_(&observer), reactor_(&reactor), agent_(std::move(agent)), arena_(std::move(arena)) {}

void LocalWorkers::greet(HostId host, const AgentOptions& options, sys::Fd recorder_memory,
                         sys::Fd stack_file) {
  std::vector<sys::Fd> fds;
  fds.push_back(std::move(recorder_memory));
  fds.push_back(std::move(stack_file));
  fds.push_back(agent_event_.fd().duplicate());
  tell_agent(Greet{.host = host, .options = options}, std::move(fds));
}

void LocalWorkers::start(StartWorker order) {
  environments_.complete(order.launch);
  std::vector<sys::Fd> fds(static_cast<std::size_t>(WorkerFd::kCount));
  const auto fd = [&fds](WorkerFd which) -> sys::Fd& { return fds[static_cast<std::size_t>(which)]; };
  sys::Event event;
  fd(WorkerFd::kRecorder) = recorder::Recorder::create_memory();
  fd(WorkerFd::kStacks) = recorder::Recorder::create_stack_file();
  fd(WorkerFd::kAgentEvent) = agent_event_.fd().duplicate();
  fd(WorkerFd::kArena) = arena_->fd().duplicate();
  fd(WorkerFd::kLink) = wire::SharedMemoryLink::create_memory();
  fd(WorkerFd::kBellMemory) = wire::Bell::create_memory();
  fd(WorkerFd::kBellEvent) = event.fd().duplicate();
  fd(WorkerFd::kDriverBellMemory) = reactor_->bell().file().duplicate();
  fd(WorkerFd::kDriverBellEvent) = reactor_->bell().event().fd().duplicate();
  wire::Bell bell(fd(WorkerFd::kBellMemory), std::move(event), reactor_->bell(), order.worker);
  links_.emplace(order.worker, std::make_shared<wire::SharedMemoryLink>(
                                   fd(WorkerFd::kLink), wire::SharedMemoryLink::End::kDriver, order.worker,
                                   std::move(bell), arena_));
  tell_agent(std::move(order), std::move(fds));
}

void LocalWorkers::send(WorkerId to, const wire::Frame& frame, wire::Urgency urgency) {
  const auto link = links_.find(to);
  if (link == links_.end()) return;
  if (urgency == wire::Urgency::kWhenAwaited) {
    link->second->send(frame, reactor_->wakes());
  } else {
    link->second->send(frame, urgency);
  }
}

void LocalWorkers::tell_agent(const ToAgent& message, std::vector<sys::Fd> fds) {
  if (!agent_) return;
  agent_->send(to_packet(message, std::move(fds)));
  if (agent_->has_unsent()) reactor_->wake_background();
}

void LocalWorkers::read_links() {
  for (const auto& [worker, link] : links_) read_link(worker, *link);
}

void LocalWorkers::read_link(WorkerId worker, wire::Link& link) {
  if (!garbled_.empty() && garbled_.contains(worker)) return;
  try {
    while (link.receive(frame_)) observer_->on_frame(worker, frame_);
  } catch (const Error& error) {
    garbled_.insert(worker);
    tell_agent(EndWorker{.worker = worker, .reason = error.what(), .fault = true});
  }
}

void LocalWorkers::watch(sys::Poller& poller) const {
  if (agent_) agent_->watch(poller);
}

void LocalWorkers::read_agent() {
  if (!agent_ || !(reactor_->was_ready(agent_->fd()) || agent_->has_unsent())) return;
  agent_->flush();
  while (const auto packet = agent_->receive()) {
    const auto news = from_packet<FromAgent>(*packet);
    if (const auto* exited = std::get_if<WorkerExited>(&news)) {
      on_exit(*exited);
    } else {
      observer_->on_news(news);
    }
  }
  if (agent_->closed())
    close({.crashed = true, .description = "was lost with its host's agent, which died."});
}

void LocalWorkers::on_exit(const WorkerExited& news) {
  const auto entry = links_.extract(news.worker);
  if (!entry) return;
  // What it sent before it died still counts.
  read_link(news.worker, *entry.mapped());
  entry.mapped()->close();
  garbled_.erase(news.worker);
  observer_->on_news(news);
}

void LocalWorkers::close(const Exit& exit) {
  agent_.reset();
  while (!links_.empty()) on_exit({.worker = links_.begin()->first, .exit = exit});
}

}  // namespace shoal::rpc
