#include "shoal/rpc/remote_hosts.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "shoal/base/text.h"
#include "shoal/wire/manifest.h"

namespace shoal::rpc {
namespace {

bool are_alike(const wire::Frame& left, const wire::Frame& right) {
  return left.type == right.type && left.call == right.call && left.body == right.body &&
         std::ranges::equal(left.attachments, right.attachments, {}, &Blob::lease, &Blob::lease);
}

// The lifeline knows, whichever connection is seen to end first: a host that was cut off closes them all.
std::string why_it_ended(const sys::Fd& lifeline, Duration patience) {
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(lifeline.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error == 0 || error == ECONNRESET || error == EPIPE) return "Shoal's process there has ended";
  return concat("it has not answered for ", time_span(patience));
}

}  // namespace

RemoteHosts::RemoteHosts(Observer& observer, std::string own_name,
                         std::shared_ptr<memory::Allocator> allocator)
    : observer_(&observer),
      own_{.name = std::move(own_name), .address = "the driver's"},
      epoll_(sys::check(::epoll_create1(EPOLL_CLOEXEC), "watch other hosts")),
      objects_(std::make_shared<wire::ObjectManager>(kDriversHost, std::move(allocator), [this](HostId host) {
        objects_->give_up_on(host, "that host was lost");
      })) {}

HostId RemoteHosts::add(HostAddress who, Duration patience, HostSockets& sockets) {
  const HostId id = who.host = static_cast<HostId>(hosts_.size() + 1);
  objects_->name_host(id, who.name);
  objects_->add_peer(id, std::move(sockets.bulk));
  const Host& added =
      hosts_.emplace_back(std::move(who), patience, std::move(sockets.lifeline),
                          std::make_shared<wire::TcpLink>(std::move(sockets.calls), id, objects_));
  subscribe(added.link->fd(), EPOLLIN | EPOLLOUT | EPOLLET, id, false);
  subscribe(added.lifeline.get(), EPOLLRDHUP | EPOLLET, id, true);
  tell(id, own_);
  for (const Host& other : hosts_) {
    if (&other == &added || !other.loss.empty()) continue;
    tell(id, other.who);
    tell(other.who.host, added.who);
  }
  return id;
}

void RemoteHosts::subscribe(int fd, std::uint32_t events, HostId host, bool is_lifeline) {
  epoll_event event{.events = events, .data = {.u32 = (2 * host) + (is_lifeline ? 1 : 0)}};
  sys::check(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watch another host");
}

RemoteHosts::Host* RemoteHosts::prepare(HostId id) {
  Host& host = hosts_.at(id - 1);
  if (!host.link) return nullptr;
  if (!std::exchange(host.has_unflushed, true)) unflushed_.push_back(&host);
  return &host;
}

void RemoteHosts::seal(Host& host) {
  if (const auto message = std::exchange(host.open, std::nullopt))
    host.link->send_later(wire::encode(*message));
}

void RemoteHosts::send(HostId host, WorkerId to, FromSequencer message, wire::Urgency urgency) {
  Host* there = prepare(host);
  if (there == nullptr) return;
  ToRelay* open = there->open ? &*there->open : nullptr;
  if (auto* invoke = std::get_if<Invoke>(&message)) {
    Fanout::CallRank rank{.worker = to,
                          .call_rank = invoke->call_rank,
                          .answers = invoke->answers,
                          .pieces = std::exchange(invoke->pieces, {})};
    auto* fanout = std::get_if<Fanout>(open);
    if (fanout == nullptr || fanout->invoke.call != invoke->call) {
      seal(*there);
      wire::expand_manifests(invoke->inputs);
      fanout = &std::get<Fanout>(there->open.emplace(Fanout{.invoke = std::move(*invoke)}));
    }
    fanout->ranks.push_back(std::move(rank));
    return;
  }
  if (auto* feed = std::get_if<Feed>(&message)) {
    auto* fanout = std::get_if<FeedFanout>(open);
    if (fanout == nullptr || fanout->feed.call != feed->call) {
      seal(*there);
      wire::expand_manifests(feed->inputs);
      fanout = &std::get<FeedFanout>(there->open.emplace(FeedFanout{.feed = std::move(*feed)}));
    }
    fanout->workers.push_back(to);
    return;
  }
  wire::Frame frame = wire::encode(message);
  auto* multicast = std::get_if<Multicast>(open);
  if (multicast == nullptr || !are_alike(multicast->frame, frame)) {
    seal(*there);
    multicast =
        &std::get<Multicast>(there->open.emplace(Multicast{.frame = std::move(frame), .urgency = urgency}));
  }
  multicast->workers.push_back(to);
}

void RemoteHosts::tell(HostId host, const ToRelay& message) {
  if (Host* there = prepare(host)) {
    seal(*there);
    there->link->send_later(wire::encode(message));
  }
}

void RemoteHosts::flush() {
  for (Host* host : unflushed_) {
    host->has_unflushed = false;
    if (!host->link) continue;
    seal(*host);
    host->link->flush();
  }
  unflushed_.clear();
}

void RemoteHosts::read() {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(0, count)))) {
    Host& host = hosts_.at((event.data.u32 / 2) - 1);
    if (host.link) read(host);
    if (host.link && event.data.u32 % 2 == 1) lose(host, why_it_ended(host.lifeline, host.patience));
  }
}

void RemoteHosts::read(Host& host) {
  try {
    while (host.link->receive(frame_)) {
      auto message = wire::decode<FromRelay>(frame_);
      if (auto* batch = std::get_if<Replies>(&message)) {
        for (auto& [worker, frame] : batch->replies) observer_->on_frame(worker, frame);
      } else if (const auto* exited = std::get_if<WorkerExited>(&message)) {
        observer_->on_news_of(host.who.host, *exited);
      } else if (const auto* probed = std::get_if<Probed>(&message)) {
        observer_->on_news_of(host.who.host, *probed);
      } else {
        observer_->on_news_of(host.who.host, Leaving{});
      }
    }
    if (host.link->has_ended()) lose(host, why_it_ended(host.lifeline, host.patience));
  } catch (const Error& error) {
    lose(host, error.what());
  }
}

void RemoteHosts::lose(Host& host, std::string why) {
  host.loss = std::move(why);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, host.link->fd(), nullptr);
  std::exchange(host.link, nullptr)->close();
  host.open.reset();
  host.lifeline = {};
  objects_->give_up_on(host.who.host, "that host was lost");
  for (const Host& other : hosts_)
    tell(other.who.host, HostAddress{.host = host.who.host, .name = host.who.name});
  observer_->on_lost(host.who.host);
}

void RemoteHosts::close() {
  for (const Host& host : hosts_) tell(host.who.host, Goodbye{});
  flush();
  objects_->stop();
  for (Host& host : hosts_) {
    if (host.link) std::exchange(host.link, nullptr)->close();
    host.lifeline = {};
  }
}

}  // namespace shoal::rpc
