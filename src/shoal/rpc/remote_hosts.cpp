#include "shoal/rpc/remote_hosts.h"

#include <algorithm>
#include <ranges>

#include "shoal/base/text.h"
#include "shoal/rpc/results.h"
#include "shoal/wire/manifest.h"

namespace shoal::rpc {
namespace {

using wire::Parcel;

bool are_alike(const wire::Frame& left, const wire::Frame& right) {
  return left.type == right.type && left.call == right.call && left.body == right.body &&
         std::ranges::equal(left.attachments, right.attachments, {}, &Blob::lease, &Blob::lease);
}

bool lends_any(const std::vector<Blobs>& inputs) {
  return std::ranges::any_of(std::views::join(inputs),
                             [](const Blob& blob) { return blob.lease() != nullptr; });
}

}  // namespace

RemoteHosts::RemoteHosts(Observer& observer, std::string own_name,
                         std::shared_ptr<memory::Allocator> allocator)
    : observer_(&observer),
      own_{.name = std::move(own_name), .address = "the driver's"},
      objects_(std::make_shared<wire::ObjectManager>(kDriversHost, std::move(allocator), [this](HostId host) {
        events_.push({.kind = HostEvent::Kind::kWanted, .who = {.host = host}});
      })) {}

RemoteHosts::Host* RemoteHosts::living(HostId id) {
  Host* host = find_in(hosts_, id);
  return host != nullptr && host->link ? host : nullptr;
}

// The tree

void RemoteHosts::add(HostAddress who, Duration patience) {
  const HostId id = who.host;
  objects_->name_host(id, who.name);
  node_.open_stream(id);
  hosts_.emplace(id, Host{.who = std::move(who),
                          .patience = patience,
                          .link = std::make_shared<wire::TreeLink>(node_, id, objects_)});
}

std::optional<RemoteHosts::Place> RemoteHosts::place(HostId host, std::size_t fanout, std::size_t of_root) {
  Host* placed = living(host);
  if (placed == nullptr) return std::nullopt;
  if (const auto failed = tree_.parent_of(host)) tell(*failed, Ping{});  // to learn when it runs again
  const HostId parent = tree_.place(host, fanout, of_root);
  if (placed->is_attached) note_detached(host);
  return Place{.parent = parent == kDriversHost ? own_ : hosts_.at(parent).who,
               .move = ++placed->move,
               .depth = tree_.path_to(host).size() - 1};
}

void RemoteHosts::add_child(HostId host, std::uint32_t move, HostSockets& sockets) {
  if (living(host) == nullptr) return;
  objects_->add_neighbour(host, std::move(sockets.bulk));
  node_.add_child(sockets.take_neighbour(host, move));
  note_attached(host, move);
}

void RemoteHosts::note_attached(HostId id, std::uint32_t move) {
  Host* host = living(id);
  if (host == nullptr || host->move != move) return;
  host->is_attached = true;
  events_.push({.kind = HostEvent::Kind::kAttached, .who = {.host = id}});
  if (tree_.path_to(id).empty()) return;  // until the orphan above it is attached
  for (const HostId below : tree_.subtree_of(id)) node_.set_route(tree_.path_to(below));
  has_unflushed_calls_ = true;
}

void RemoteHosts::note_detached(HostId id) {
  hosts_.at(id).is_attached = false;
  events_.push({.kind = HostEvent::Kind::kDetached, .who = {.host = id}});
}

void RemoteHosts::note_break(const wire::TreeNode::Break& end) {
  const Host* host = living(end.host);
  if (host == nullptr || host->move != end.move) return;
  if (!end.trouble.empty()) {
    lose(end.host, end.trouble);
  } else {
    lose(end.host, end.is_silent ? concat("it has not answered for ", time_span(host->patience))
                                 : "Shoal's process there has ended");
  }
}

void RemoteHosts::lose_orphan(HostId host, bool is_silent) {
  if (!is_attached(host)) note_break({.host = host, .move = hosts_.at(host).move, .is_silent = is_silent});
}

void RemoteHosts::lose(HostId host, std::string why) {
  Host* lost = living(host);
  if (lost == nullptr) return;
  lost->loss = std::move(why);
  lost->is_attached = false;
  lost->open.reset();
  std::exchange(lost->link, nullptr)->close();
  node_.close_stream(host);
  node_.drop_child(host);
  objects_->give_up_on(host, "that host was lost");
  for (const HostId orphan : tree_.remove(host)) note_detached(orphan);
  for (const HostId other : std::views::keys(hosts_))
    tell(other, FoundHost{.who = {.host = host, .name = lost->who.name}});
  events_.push({.kind = HostEvent::Kind::kLost, .who = {.host = host}});
  observer_->on_lost(host);
}

void RemoteHosts::close() {
  // A host passes nothing on after its own goodbye, so those below it get theirs first.
  const std::vector<HostId> hosts = tree_.subtree_of(kDriversHost);
  for (const HostId host : std::views::reverse(hosts)) tell(host, Goodbye{});
  flush();
  objects_->stop();
  for (Host& host : std::views::values(hosts_)) {
    if (host.link) std::exchange(host.link, nullptr)->close();
  }
  node_.close();
  events_.close();
}

// Sending

RemoteHosts::Invocation::Invocation(Invoke invoke, bool has_pieces) : invoke_(std::move(invoke)) {
  wire::expand_manifests(invoke_.inputs);
  if (!has_pieces && !invoke_.arguments.lease() && !lends_any(invoke_.inputs))
    shared_ = encode_shared(Fanout{.invoke = invoke_});
}

void RemoteHosts::invoke(HostId host, const Invocation& call, std::span<const ActiveCall::Rank> ranks,
                         std::size_t first, std::vector<Blobs>& pieces) {
  has_unflushed_calls_ = true;
  // Mostly the host need not be looked up, since the node drops what is sent to one that was lost.
  Host* there = call.shared_.empty() || !unflushed_.empty() ? living(host) : nullptr;
  if (call.shared_.empty()) {
    if (there == nullptr) return;
    auto* fanout = there->open ? std::get_if<Fanout>(&*there->open) : nullptr;
    if (fanout == nullptr || fanout->invoke.call != call.invoke_.call) {
      seal(*prepare(host));
      fanout = &std::get<Fanout>(there->open.emplace(Fanout{.invoke = call.invoke_}));
    }
    for (std::size_t call_rank = first; const ActiveCall::Rank& rank : ranks) {
      fanout->ranks.push_back({.worker = rank.worker,
                               .call_rank = static_cast<std::uint32_t>(call_rank),
                               .answers = rank.answers,
                               .pieces = pieces.empty() ? Blobs() : std::move(pieces[call_rank])});
      ++call_rank;
    }
    node_.send({.call = call.invoke_.call,
                .host = host,
                .ranks = static_cast<std::uint16_t>(ranks.size()),
                .kind = Parcel::Kind::kExpect});
    return;
  }
  if (there != nullptr && there->has_unflushed) hand_to_node(*there);
  for (std::size_t index = 0; index < ranks.size();) {
    Parcel row{.call = call.invoke_.call,
               .host = host,
               .worker = ranks[index].worker,
               .call_rank = static_cast<std::uint32_t>(first + index),
               .kind = Parcel::Kind::kCall};
    for (; index < ranks.size() && row.ranks < Parcel::kMostRanks &&
           ranks[index].worker == row.worker + row.ranks;
         ++index)
      row.answers |= (ranks[index].answers ? 1U : 0U) << row.ranks++;
    node_.send(row, call.shared_);
  }
}

RemoteHosts::Host* RemoteHosts::prepare(HostId id) {
  Host* host = living(id);
  if (host != nullptr && !std::exchange(host->has_unflushed, true)) unflushed_.push_back(host);
  return host;
}

void RemoteHosts::seal(Host& host) {
  if (const auto message = std::exchange(host.open, std::nullopt))
    host.link->send_later(wire::encode(*message));
}

void RemoteHosts::hand_to_node(Host& host) {
  seal(host);
  host.link->flush(wire::Urgency::kNever);
}

void RemoteHosts::send(HostId host, WorkerId to, FromSequencer message, wire::Urgency urgency) {
  Host* there = prepare(host);
  if (there == nullptr) return;
  if (auto* feed = std::get_if<Feed>(&message)) {
    send_feed(*there, to, std::move(*feed));
    return;
  }
  ToRelay* open = there->open ? &*there->open : nullptr;
  wire::Frame frame = wire::encode(message);
  auto* multicast = std::get_if<Multicast>(open);
  if (multicast == nullptr || !are_alike(multicast->frame, frame)) {
    seal(*there);
    multicast =
        &std::get<Multicast>(there->open.emplace(Multicast{.frame = std::move(frame), .urgency = urgency}));
  }
  multicast->workers.push_back(to);
}

void RemoteHosts::send_feed(Host& host, WorkerId to, Feed message) {
  if (!feed_ || feed_->message.call != message.call) {
    wire::expand_manifests(message.inputs);
    const Blob shared = lends_any(message.inputs) ? Blob() : encode_shared(FeedFanout{.feed = message});
    feed_ = {.message = std::move(message), .shared = shared};
  }
  const CallId call = feed_->message.call;
  if (!feed_->shared.empty()) {
    hand_to_node(host);
    node_.send({.call = call, .host = host.who.host, .worker = to, .kind = Parcel::Kind::kFeed},
               feed_->shared);
    return;
  }
  auto* fanout = host.open ? std::get_if<FeedFanout>(&*host.open) : nullptr;
  if (fanout == nullptr || fanout->feed.call != call) {
    seal(host);
    fanout = &std::get<FeedFanout>(host.open.emplace(FeedFanout{.feed = feed_->message}));
  }
  fanout->workers.push_back(to);
}

void RemoteHosts::tell(HostId host, const ToRelay& message) {
  if (Host* there = prepare(host)) {
    seal(*there);
    there->link->send_later(wire::encode(message));
  }
}

void RemoteHosts::flush() {
  feed_.reset();
  if (!std::exchange(has_unflushed_calls_, false) && unflushed_.empty()) return;
  for (Host* host : unflushed_) {
    host->has_unflushed = false;
    if (host->link) hand_to_node(*host);
  }
  unflushed_.clear();
  node_.flush();
}

// Receiving

void RemoteHosts::read() {
  wire::TreeNode::News news = node_.read();
  for (wire::Batch& batch : news.arrivals) {
    for (const Parcel& parcel : batch.parcels()) {
      try {
        if (parcel.has_replies()) {
          read_results(parcel, batch.body_of(parcel));
        } else if (Host* host = living(parcel.host)) {
          read(*host, batch.body_of(parcel));
        }
      } catch (const Error& error) {
        lose(parcel.host, error.what());
      }
    }
  }
  for (const wire::TreeNode::Break& end : news.of_children) {
    objects_->drop_neighbour(end.host);
    note_break(end);
  }
}

// If their host has just been lost, the sequencer has done with those ranks.
void RemoteHosts::read_results(const Parcel& parcel, const Blob& body) {
  const RankRow row{
      .call = parcel.call, .worker = parcel.worker, .call_rank = parcel.call_rank, .count = parcel.ranks};
  if (parcel.kind == Parcel::Kind::kSameResults) {
    observer_->on_results(row, {&body, 1});
  } else {
    unpack_results(parcel, body, values_);
    observer_->on_results(row, values_);
  }
}

void RemoteHosts::read(Host& host, const Blob& body) {
  const auto handle = [&]<class Message>(Message& message) {
    if constexpr (requires { on(host, std::move(message)); }) {
      on(host, std::move(message));
    } else {
      observer_->on_news_of(host.who.host, message);
    }
  };
  host.link->give(body);
  while (host.link && host.link->receive(frame_)) {
    auto message = wire::decode<FromRelay>(frame_);
    std::visit(handle, message);
  }
}

void RemoteHosts::on(Host& /*host*/, Replies message) {
  for (auto& [worker, frame] : message.replies) observer_->on_frame(worker, frame);
}

void RemoteHosts::on(Host& /*host*/, const Attached& message) { note_attached(message.child, message.move); }

void RemoteHosts::on(Host& /*host*/, const wire::TreeNode::Break& message) { note_break(message); }

void RemoteHosts::on(Host& host, const FindHost& message) {
  FoundHost answer{.who = own_, .is_wanted = message.is_wanted};
  if (const Host* found = find_in(hosts_, message.host))
    answer.who = found->link ? found->who : HostAddress{.host = message.host, .name = found->who.name};
  tell(host.who.host, answer);
}

void RemoteHosts::on(Host& host, Ping /*message*/) { tree_.trust(host.who.host); }

void RemoteHosts::on(Host& host, DaemonMessage message) {
  events_.push({.who = {.host = host.who.host}, .bytes = std::move(message.bytes)});
}

}  // namespace shoal::rpc
