#include "shoal/agent/outposts.h"

#include <algorithm>
#include <array>

#include "shoal/base/text.h"
#include "shoal/sys/poll.h"

namespace shoal::agent {

void Outposts::add(std::string name, sys::Fd socket, Time now) {
  outposts_.push_back({.number = static_cast<rpc::HostId>(outposts_.size() + 1),
                       .name = std::move(name),
                       .socket = sys::PacketSocket(std::move(socket)),
                       .latest = {.at = now}});
}

void Outposts::expect(rpc::Placed worker) {
  Outpost& outpost = outposts_.at(worker.host - 1);
  if (worker.worker > outpost.latest.report.newest) outpost.expected.push_back(std::move(worker));
  ++changes_;
}

void Outposts::lose(std::size_t host, std::string story, Time now) {
  Outpost& outpost = outposts_.at(host - 1);
  outpost.socket.reset();
  outpost.loss = std::move(story);
  outpost.lost_at = now;
  ++changes_;
}

Time Outposts::read(Time now) {
  constexpr int kPacketsInATurn = 1024;  // so that a flood from one host leaves time for the rest
  Time next = kNever;
  for (Outpost& outpost : outposts_) {
    if (!outpost.socket) continue;
    outpost.socket->flush();
    for (int count = 0; const auto packet = outpost.socket->receive();) {
      std::visit([&]<class Message>(Message&& message) { on(outpost, std::forward<Message>(message), now); },
                 rpc::from_packet<FromOutpost>(*packet));
      if (++count < kPacketsInATurn) continue;
      next = now;
      break;
    }
    if (outpost.socket->closed()) outpost.socket.reset();
  }
  return next;
}

void Outposts::on(Outpost& /*outpost*/, const Console::Utterance& message, Time now) {
  console_->take(message, now);
}

void Outposts::on(Outpost& /*outpost*/, const sys::RollingFile::Change& message, Time /*now*/) {
  const std::string path = concat(folder_, "/", message.path.substr(message.path.rfind('/') + 1));
  if (message.bytes.empty()) {
    files_.erase(path);
    sys::RollingFile::remove(path);
  } else {
    files_.try_emplace(path, path, message.limit, message.header).first->second.append(message.bytes);
  }
}

void Outposts::on(Outpost& outpost, HostReport message, Time now) {
  if (message.answers == 0) ++changes_;
  if (message.is_examination) {
    outpost.examination = {.report = std::move(message), .at = now};
  } else {
    outpost.answered = std::max(outpost.answered, message.answers);
    std::erase_if(outpost.expected, [&](const rpc::Placed& one) { return one.worker <= message.newest; });
    outpost.latest = {.report = std::move(message), .at = now};
  }
}

void Outposts::on(Outpost& outpost, AskTime /*message*/, Time /*now*/) {
  const TellTime answer{.nanoseconds = Clock::now().time_since_epoch().count(), .host = outpost.number};
  if (outpost.socket) outpost.socket->send(rpc::to_packet(ToOutpost(answer)));
}

void Outposts::list_sockets(std::vector<pollfd>& watched) const {
  for (const Outpost& outpost : outposts_) {
    if (outpost.socket)
      watched.push_back({.fd = outpost.socket->fd(), .events = outpost.socket->events(), .revents = 0});
  }
}

void Outposts::ask(bool examine) {
  const Ask question{.number = ++(examine ? last_examination_ : last_status_), .examine = examine};
  for (Outpost& outpost : outposts_) {
    if (outpost.socket) outpost.socket->send(rpc::to_packet(ToOutpost(question)));
  }
}

bool Outposts::has_answered(const Outpost& outpost, bool examine) const {
  return examine ? outpost.examination.report.answers == last_examination_ : outpost.answered == last_status_;
}

bool Outposts::have_answered(bool examine) const {
  return std::ranges::all_of(outposts_,
                             [&](const Outpost& one) { return !one.socket || has_answered(one, examine); });
}

bool Outposts::are_gone() const {
  return std::ranges::none_of(outposts_, [](const Outpost& one) { return one.socket.has_value(); });
}

void Outposts::add_pulses(std::vector<Pulse>& pulses) const {
  for (const Outpost& outpost : outposts_) {
    const std::vector<Pulse>& more = outpost.latest.report.pulses;
    if (outpost.socket) pulses.insert(pulses.end(), more.begin(), more.end());
  }
}

void Outposts::add_stages(std::vector<Stage>& stages, Time now) const {
  for (const Outpost& outpost : outposts_) {
    if (!outpost.socket) continue;
    for (const Stage& stage : outpost.latest.report.stages)
      stages.emplace_back(stage).age_ns += Duration(now - outpost.latest.at).count();
  }
}

std::vector<JsonObject> Outposts::json(bool examined, Time now) const {
  const auto seconds_since = [now](Time then) { return seconds_in(now - then); };
  std::vector<JsonObject> hosts;
  for (const Outpost& outpost : outposts_) {
    const bool answers = has_answered(outpost, examined);
    const Heard& heard = examined && answers ? outpost.examination : outpost.latest;
    std::vector<JsonObject> workers;
    workers.reserve(heard.report.workers.size());
    for (const std::string& text : heard.report.workers) workers.push_back(JsonObject::from_text(text));
    for (const rpc::Placed& one : outpost.expected) {
      if (one.worker <= heard.report.newest) continue;
      JsonObject& json = workers.emplace_back();
      json.add("id", one.worker).add("origin", one.origin).add("mesh", one.mesh).add("rank", one.rank);
      json.add("phase", "waiting").add("detail", "for news from its host");
    }
    JsonObject& json = hosts.emplace_back();
    json.add("name", outpost.name)
        .add("silent", outpost.socket && !answers)
        .add("age", seconds_since(heard.at))
        .add("workers", workers);
    if (!outpost.loss.empty()) json.add("loss", outpost.loss).add("lost_for", seconds_since(outpost.lost_at));
  }
  return hosts;
}

Headquarters::Headquarters(sys::Fd socket, Console& console)
    : socket_(std::move(socket)), console_(&console) {
  console_->divert([this](Console::Utterance said) { send_if_room(std::move(said)); });
  sys::RollingFile::divert([this](sys::RollingFile::Change change) { send_if_room(std::move(change)); });
}

Headquarters::~Headquarters() {
  console_->divert(nullptr);
  sys::RollingFile::divert(nullptr);
  for (const Time end = Clock::now() + limits::kLastOutput; socket_.has_unsent() && Clock::now() < end;) {
    std::array writable{pollfd{.fd = socket_.fd(), .events = POLLOUT, .revents = 0}};
    sys::poll_until(writable, end);
    socket_.flush();
  }
}

void Headquarters::send_if_room(const FromOutpost& message) {
  if (socket_.unsent_bytes() < limits::kUnforwardedBytes) socket_.send(rpc::to_packet(message));
}

void Headquarters::report(HostReport report) {
  if (socket_.unsent_bytes() < 2 * limits::kUnforwardedBytes)
    socket_.send(rpc::to_packet(FromOutpost(std::move(report))));
}

std::optional<Ask> Headquarters::next_question() {
  socket_.flush();
  while (const auto packet = socket_.receive()) {
    const auto message = rpc::from_packet<ToOutpost>(*packet);
    if (const auto* question = std::get_if<Ask>(&message)) return *question;
    const auto& told = std::get<TellTime>(message);
    clock_.hear(Duration(told.nanoseconds), Clock::now());
    host_ = told.host;
  }
  if (clock_.begin_asking(Clock::now())) socket_.send(rpc::to_packet(FromOutpost(AskTime{})));
  return std::nullopt;
}

pollfd Headquarters::watched() const {
  return {.fd = is_gone() ? -1 : socket_.fd(), .events = socket_.events(), .revents = 0};
}

}  // namespace shoal::agent
