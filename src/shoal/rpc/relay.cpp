#include "shoal/rpc/relay.h"

#include "shoal/base/text.h"
#include "shoal/recorder/recorder.h"
#include "shoal/wire/manifest.h"

namespace shoal::rpc {
namespace {

// Counted, and not timed, so that hosts which were all suspended together do not all move.
constexpr std::size_t kBeatsBeforeMoving = 4;

template <class Message, class Variant>
bool holds(const wire::Frame& frame) {
  static const std::size_t type = Variant(Message{}).index();
  return frame.type == type;
}

bool is_reply(const wire::Frame& frame) {
  return holds<Returned, ToSequencer>(frame) || holds<Raised, ToSequencer>(frame);
}

// Arguments are sure to be read, so they are sent for while the worker is still busy.
void send_for(const Blob& blob) {
  if (!blob.is_here()) blob.lease()->fetch({{.size = blob.size()}}, [](const std::string& /*trouble*/) {});
}

}  // namespace

Relay::Relay(HostId host, sys::Fd agent, const AgentOptions& options, std::uint64_t memory_limit,
             Duration patience)
    : host_(host),
      between_beats_(patience / (2 * kBeatsBeforeMoving)),
      allocator_(std::make_shared<memory::Allocator>(memory::ArenaFile::create(), kDriver, memory_limit)),
      reactor_(*this, wire::Bell()),
      node_(host),
      objects_(std::make_shared<wire::ObjectManager>(
          host, allocator_,
          [this](HostId other) {
            link_->send(wire::encode(FromRelay(FindHost{.host = other, .is_wanted = true})),
                        wire::Urgency::kNow);
          })),
      link_(std::make_shared<wire::TreeLink>(node_, host, objects_)),
      workers_(*this, reactor_, std::move(agent), allocator_->file()) {
  workers_.greet(host, options, recorder::Recorder::create_memory(), recorder::Recorder::create_stack_file());
  reactor_.start();
}

std::string Relay::close() {
  reactor_.stop();
  reactor_.locked([this] { end(""); });
  objects_->stop();
  return reactor_.locked([this] { return ending_.value_or(""); });
}

void Relay::end(std::string trouble) {
  if (ending_) return;
  ending_ = std::move(trouble);
  send_replies();
  link_->close();
  node_.close();
  workers_.close({});
  results_ = {};
  frames_ = {};
  events_.close();
}

void Relay::set_parent(HostId parent, HostSockets sockets) {
  reactor_.locked([&] {
    if (ending_) return;
    parent_ = parent;
    ++parents_;
    is_cut_off_ = false;
    node_.set_parent(sockets.take_neighbour(parent, 0));
    objects_->add_neighbour(parent, std::move(sockets.bulk));
    objects_->set_parent(parent);
    workers_.connect_agent(SetParent{parent}, std::move(sockets.agent));
    tell(FindHost{parent});
  });
}

void Relay::add_child(HostId host, std::uint32_t move, HostSockets sockets) {
  reactor_.locked([&] {
    if (ending_) return;
    node_.add_child(sockets.take_neighbour(host, move));
    objects_->add_neighbour(host, std::move(sockets.bulk));
    workers_.connect_agent(AddChild{host}, std::move(sockets.agent));
    tell(Attached{.child = host, .move = move});
    tell(FindHost{host});
  });
}

void Relay::add_peer(HostId host, sys::Socket socket, Duration patience) {
  objects_->add_peer(host, std::move(socket), patience);
  reactor_.locked([&] { tell(FindHost{host}); });
}

void Relay::tell_driver(std::string bytes) {
  reactor_.locked([&] { tell(DaemonMessage{std::move(bytes)}); });
}

void Relay::say_leaving() {
  reactor_.locked([&] { tell(Leaving{}); });
}

void Relay::watch(sys::Poller& poller) {
  if (ending_) return;
  poller.watch(node_.fd());
  workers_.watch(poller);
}

Time Relay::do_background_work(Time now) {
  if (ending_) return kNever;
  if (reactor_.was_ready(node_.fd())) read_tree();
  workers_.read_agent();
  if (!workers_.has_agent()) end("its agent has ended");
  if (now >= replies_due_) send_replies();
  if (now >= next_beat_) {
    if (node_.beat() >= kBeatsBeforeMoving) ask_to_move();
    next_beat_ = now + between_beats_;
  }
  return std::min({replies_due_, next_beat_, node_.flush(), allocator_->trim_if_due(now)});
}

bool Relay::settle() {
  node_.flush();
  return true;
}

void Relay::read_tree() {
  wire::TreeNode::News news = node_.read();
  try {
    for (wire::Batch& batch : news.arrivals) {
      for (const wire::Parcel& parcel : batch.parcels()) read(parcel, batch.body_of(parcel));
    }
    deliver_feed();
  } catch (const Error& error) {
    end(error.what());
  }
  for (const wire::TreeNode::Break& loss : news.of_children) {
    objects_->drop_neighbour(loss.host);
    tell(loss);
  }
  if (news.of_parent) lose_parent(*news.of_parent);
}

void Relay::lose_parent(const wire::TreeNode::Break& loss) {
  if (!loss.trouble.empty()) {
    end(loss.trouble);
  } else if (loss.host == kDriversHost) {
    end(loss.is_silent ? "it was cut off from the driver, so its workers were ended" : "");
  } else {
    is_cut_off_ = loss.is_silent;
    ask_to_move();
  }
}

void Relay::ask_to_move() {
  const std::optional<HostId> parent = std::exchange(parent_, std::nullopt);
  if (!parent) return;
  objects_->drop_neighbour(*parent);
  events_.push({.kind = HostEvent::Kind::kDetached});
}

void Relay::read(const wire::Parcel& parcel, const Blob& body) {
  if (ending_) return;
  const bool is_feed = parcel.kind == wire::Parcel::Kind::kFeed;
  if (!is_feed || (feed_ && feed_->feed.call != parcel.call)) deliver_feed();
  if (is_feed) {
    if (!feed_) feed_ = decode_shared<FeedFanout>(body);
    feed_->workers.push_back(parcel.worker);
    return;
  }
  if (parcel.kind == wire::Parcel::Kind::kCall) {
    auto call = decode_shared<Fanout>(body);
    for (std::uint32_t index = 0; index < parcel.ranks; ++index) {
      call.ranks.push_back({.worker = parcel.worker + index,
                            .call_rank = parcel.call_rank + index,
                            .answers = ((parcel.answers >> index) & 1U) != 0});
    }
    on(std::move(call));
    return;
  }
  const auto handle = [this]<class Message>(Message& message) {
    if constexpr (requires { on(std::move(message)); }) {
      on(std::move(message));
    } else {
      workers_.tell_agent(message);
    }
  };
  link_->give(body);
  while (!ending_ && link_->receive(frame_)) {
    auto message = wire::decode<ToRelay>(frame_);
    std::visit(handle, message);
  }
}

void Relay::deliver_feed() {
  if (auto feed = std::exchange(feed_, std::nullopt)) on(std::move(*feed));
}

void Relay::on(Fanout message) {
  if (!message.invoke.alone) unanswered_.expect(message.invoke.call, message.ranks.size());
  send_for(message.invoke.arguments);
  wire::make_manifests(*allocator_, message.invoke.inputs);
  FromSequencer each(std::move(message.invoke));
  auto& invoke = std::get<Invoke>(each);
  for (Fanout::CallRank& rank : message.ranks) {
    invoke.call_rank = rank.call_rank;
    invoke.answers = rank.answers;
    invoke.pieces = std::move(rank.pieces);
    for (const Blob& piece : invoke.pieces) send_for(piece);
    workers_.send(rank.worker, wire::encode(each), wire::Urgency::kWhenAwaited);
  }
}

void Relay::on(FeedFanout message) {
  wire::make_manifests(*allocator_, message.feed.inputs);
  const wire::Frame frame = wire::encode(FromSequencer(std::move(message.feed)));
  for (const WorkerId worker : message.workers) workers_.send(worker, frame, wire::Urgency::kNow);
}

void Relay::on(const Multicast& message) {
  if (holds<Drop, FromSequencer>(message.frame)) unanswered_.forget(message.frame.call);
  for (const WorkerId worker : message.workers) workers_.send(worker, message.frame, message.urgency);
}

void Relay::on(StartWorker message) {
  const WorkerId worker = message.worker;
  try {
    workers_.start(std::move(message));
  } catch (const Error& error) {
    on_news(WorkerExited{.worker = worker,
                         .exit = {.crashed = true, .description = concat("did not start: ", error.what())}});
  }
}

void Relay::on(const FoundHost& message) {
  const HostAddress& who = message.who;
  objects_->name_host(who.host, who.name);
  if (who.address.empty()) {
    node_.drop_child(who.host);
    objects_->give_up_on(who.host, "that host was lost");
  } else if (message.is_wanted) {
    events_.push({.kind = HostEvent::Kind::kWanted, .who = who});
  }
}

void Relay::on(DaemonMessage message) { events_.push({.bytes = std::move(message.bytes)}); }

void Relay::on(Goodbye message) {
  workers_.tell_agent(message);
  end("");
}

void Relay::on_frame(WorkerId from, wire::Frame& frame) {
  // A result waits a moment for the rest of its call's, so that they travel together.
  const bool is_result = holds<Returned, ToSequencer>(frame);
  const bool has_more_to_come = is_reply(frame) && unanswered_.count(frame.call, 1);
  if (is_result && frame.attachments.empty()) {
    send_frames();
    results_.add(from, std::get<Returned>(wire::decode<ToSequencer>(frame)));
  } else {
    results_.send(node_, host_);
    frames_.replies.push_back({.worker = from, .frame = std::exchange(frame, {})});
  }
  replies_due_ = is_result && has_more_to_come
                     ? std::min(replies_due_, Clock::now() + limits::kReplyGathering)
                     : Time::min();
}

void Relay::send_frames() {
  if (frames_.replies.empty()) return;
  for (const auto& [worker, frame] : frames_.replies) {
    if (is_reply(frame))
      node_.send({.call = frame.call, .host = host_, .ranks = 1, .kind = wire::Parcel::Kind::kReplied});
  }
  link_->send(wire::encode(FromRelay(std::exchange(frames_, {}))), wire::Urgency::kNever);
}

void Relay::send_replies() {
  replies_due_ = kNever;
  results_.send(node_, host_);
  send_frames();
}

void Relay::tell(const FromRelay& message) { link_->send(wire::encode(message), wire::Urgency::kNever); }

void Relay::on_news(const FromAgent& news) {
  send_replies();
  if (const auto* exited = std::get_if<WorkerExited>(&news)) {
    unanswered_.forget_all();
    WorkerExited passed_on = *exited;
    passed_on.exit.host_lost = !workers_.has_agent();
    tell(std::move(passed_on));
  } else if (const auto* probed = std::get_if<Probed>(&news)) {
    tell(*probed);
  } else if (std::holds_alternative<Leaving>(news)) {
    tell(Leaving{});
  } else if (const auto* damaged = std::get_if<LoseHost>(&news)) {
    tell(*damaged);
  } else if (const auto* lost = std::get_if<LostParent>(&news);
             lost != nullptr && lost->connection == parents_) {
    ask_to_move();
  }
}

}  // namespace shoal::rpc
