#include "shoal/agent/agent_links.h"

#include <algorithm>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::agent {

RemoteAgents::RemoteAgent& RemoteAgents::at(rpc::HostId host) {
  if (host > remotes_.size()) remotes_.resize(host);
  return remotes_.at(host - 1);
}

void RemoteAgents::add(rpc::HostId host, std::string name, Time now) {
  at(host).name = std::move(name);
  at(host).latest.at = now;
}

void RemoteAgents::expect(rpc::Placed worker) {
  RemoteAgent& remote = at(worker.host);
  if (worker.worker > remote.latest.report.newest) remote.expected.push_back(std::move(worker));
  ++changes_;
}

void RemoteAgents::lose(std::size_t host, std::string description, Time now) {
  RemoteAgent& remote = remotes_.at(host - 1);
  remote.socket.reset();
  remote.loss = std::move(description);
  remote.lost_at = now;
  ++changes_;
}

Time RemoteAgents::read(Time now) {
  constexpr int kPacketsAtOnce = 1024;  // so that a flood from one host leaves time for the rest
  Time next = kNever;
  for (RemoteAgent& remote : remotes_) {
    if (!remote.socket) continue;
    remote.socket->flush();
    for (int count = 0; const auto packet = remote.socket->receive();) {
      std::visit([&]<class Message>(Message&& message) { on(remote, std::forward<Message>(message), now); },
                 rpc::from_packet<ToHead>(*packet));
      if (++count < kPacketsAtOnce) continue;
      next = now;
      break;
    }
    if (remote.socket->closed()) remote.socket.reset();
  }
  return next;
}

void RemoteAgents::on(RemoteAgent& /*remote*/, const Console::Message& message, Time now) {
  console_->take(message, now);
}

void RemoteAgents::on(RemoteAgent& /*remote*/, const sys::RollingFile::Change& message, Time /*now*/) {
  const std::string path = concat(folder_, "/", message.path.substr(message.path.rfind('/') + 1));
  if (message.bytes.empty()) {
    files_.erase(path);
    sys::RollingFile::remove(path);
  } else {
    files_.try_emplace(path, path, message.limit, message.header).first->second.append(message.bytes);
  }
}

void RemoteAgents::on(RemoteAgent& remote, HostReport message, Time now) {
  if (message.answers == 0) ++changes_;
  if (message.is_examination) {
    remote.examination = {.report = std::move(message), .at = now};
  } else {
    remote.answered = std::max(remote.answered, message.answers);
    std::erase_if(remote.expected, [&](const rpc::Placed& one) { return one.worker <= message.newest; });
    remote.latest = {.report = std::move(message), .at = now};
  }
}

void RemoteAgents::on(RemoteAgent& remote, AskTime /*message*/, Time /*now*/) {
  const TellTime answer{.nanoseconds = Clock::now().time_since_epoch().count()};
  if (remote.socket) remote.socket->send(rpc::to_packet(FromHead(answer)));
}

void RemoteAgents::watch(sys::Poller& poller) const {
  for (const RemoteAgent& remote : remotes_) {
    if (remote.socket) remote.socket->watch(poller);
  }
}

void RemoteAgents::ask(bool examine) {
  const Ask question{.number = ++(examine ? last_examination_ : last_status_), .examine = examine};
  for (RemoteAgent& remote : remotes_) {
    if (remote.socket) remote.socket->send(rpc::to_packet(FromHead(question)));
  }
}

bool RemoteAgents::has_answered(const RemoteAgent& remote, bool examine) const {
  return examine ? remote.examination.report.answers == last_examination_ : remote.answered == last_status_;
}

bool RemoteAgents::have_answered(bool examine) const {
  return std::ranges::all_of(
      remotes_, [&](const RemoteAgent& one) { return !one.socket || has_answered(one, examine); });
}

bool RemoteAgents::are_gone() const {
  return std::ranges::none_of(remotes_, [](const RemoteAgent& one) { return one.socket.has_value(); });
}

void RemoteAgents::add_progress_notes(std::vector<ProgressNote>& notes) const {
  for (const RemoteAgent& remote : remotes_) {
    const std::vector<ProgressNote>& more = remote.latest.report.notes;
    if (remote.socket) notes.insert(notes.end(), more.begin(), more.end());
  }
}

void RemoteAgents::add_stages(std::vector<StartStage>& stages, Time now) const {
  for (const RemoteAgent& remote : remotes_) {
    if (!remote.socket) continue;
    for (const StartStage& stage : remote.latest.report.stages)
      stages.emplace_back(stage).age_ns += Duration(now - remote.latest.at).count();
  }
}

std::vector<JsonObject> RemoteAgents::json(bool examined, Time now) const {
  const auto seconds_since = [now](Time then) { return seconds_in(now - then); };
  std::vector<JsonObject> hosts;
  for (const RemoteAgent& remote : remotes_) {
    const bool answers = has_answered(remote, examined);
    const Heard& heard = examined && answers ? remote.examination : remote.latest;
    std::vector<JsonObject> workers = transformed(heard.report.workers, JsonObject::from_text);
    for (const rpc::Placed& one : remote.expected) {
      if (one.worker <= heard.report.newest) continue;
      JsonObject& json = workers.emplace_back();
      json.add("id", one.worker).add("origin", one.origin).add("mesh", one.mesh).add("rank", one.rank);
      json.add("phase", "waiting").add("detail", "for news from its host");
    }
    JsonObject& json = hosts.emplace_back();
    json.add("name", remote.name)
        .add("silent", remote.socket && !answers)
        .add("age", seconds_since(heard.at))
        .add("workers", workers);
    if (!remote.loss.empty()) json.add("loss", remote.loss).add("lost_for", seconds_since(remote.lost_at));
  }
  return hosts;
}

HeadClient::HeadClient(Console& console) : console_(&console) {
  console_->divert([this](Console::Message said) { send_if_room(std::move(said)); });
  sys::RollingFile::divert([this](sys::RollingFile::Change change) { send_if_room(std::move(change)); });
}

HeadClient::~HeadClient() {
  console_->divert(nullptr);
  sys::RollingFile::divert(nullptr);
  for (const Time end = Clock::now() + limits::kLastOutput; socket_.has_unsent() && Clock::now() < end;) {
    sys::wait_for(socket_.fd(), POLLOUT, end);
    socket_.flush();
  }
}

void HeadClient::connect(rpc::HostId parent, sys::Socket socket) {
  parent_ = parent;
  socket_ = sys::PacketSocket(std::move(socket));
}

void HeadClient::send_if_room(const ToHead& message) {
  // Reports still get through a flood of output.
  const std::size_t room = limits::kUnforwardedBytes * (std::holds_alternative<HostReport>(message) ? 2 : 1);
  if (socket_.unsent_bytes() < room) socket_.send(rpc::to_packet(message));
}

std::optional<Ask> HeadClient::next_question() {
  if (!parent_) return std::nullopt;
  socket_.flush();
  while (const auto packet = socket_.receive()) {
    const auto message = rpc::from_packet<FromHead>(*packet);
    if (const auto* question = std::get_if<Ask>(&message)) return *question;
    const auto& told = std::get<TellTime>(message);
    clock_.hear(Duration(told.nanoseconds), Clock::now());
  }
  if (clock_.begin_asking(Clock::now())) socket_.send(rpc::to_packet(ToHead(AskTime{})));
  return std::nullopt;
}

}  // namespace shoal::agent
