#include "shoal/rpc/relay.h"

#include <sys/socket.h>

#include "shoal/base/text.h"
#include "shoal/recorder/recorder.h"
#include "shoal/wire/manifest.h"

namespace shoal::rpc {
namespace {

template <class Message, class Variant>
bool holds(const wire::Frame& frame) {
  static const std::size_t type = Variant(Message{}).index();
  return frame.type == type;
}

// Arguments are sure to be read, so they are sent for while the worker is still busy.
void send_for(const Blob& blob) {
  if (!blob.is_here()) blob.lease()->fetch({{.size = blob.size()}}, [](const std::string& /*trouble*/) {});
}

}  // namespace

Relay::Relay(HostId host, sys::Fd agent, HostSockets sockets, const AgentOptions& options,
             std::uint64_t memory_limit)
    : allocator_(std::make_shared<memory::Allocator>(memory::ArenaFile::create(), kDriver, memory_limit)),
      reactor_(*this, wire::Bell()),
      objects_(
          std::make_shared<wire::ObjectManager>(host, allocator_, [this](HostId other) { want(other); })),
      workers_(*this, reactor_, std::move(agent), allocator_->file()),
      lifeline_(std::move(sockets.lifeline)),
      link_(std::make_shared<wire::TcpLink>(std::move(sockets.calls), host, objects_)) {
  objects_->add_peer(kDriversHost, std::move(sockets.bulk));
  workers_.greet(host, options, recorder::Recorder::create_memory(), recorder::Recorder::create_stack_file());
  workers_.connect_agent(SetParent{kDriversHost}, std::move(sockets.agent));
  reactor_.start();
}

std::string Relay::close() {
  reactor_.stop();
  reactor_.locked([this] { end("it was closed"); });
  objects_->stop();
  const std::scoped_lock lock(mutex_);
  return ending_.value_or("");
}

void Relay::end(std::string trouble) {
  if (std::exchange(is_over_, true)) return;
  send_replies();
  link_->flush();
  link_->close();
  workers_.close({});
  replies_ = {};
  const std::scoped_lock lock(mutex_);
  ending_ = std::move(trouble);
  changed_.notify_all();
}

void Relay::want(HostId host) {
  const std::scoped_lock lock(mutex_);
  wanted_.push_back(host);
  changed_.notify_all();
}

std::optional<HostAddress> Relay::next_wanted_host() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return ending_ || !wanted_.empty(); });
    if (ending_) return std::nullopt;
    const HostId host = wanted_.front();
    wanted_.pop_front();
    if (addresses_[host].port != 0) return addresses_[host];
    objects_->give_up_on(host, "that host was lost");
  }
}

void Relay::watch(sys::Poller& poller) {
  if (is_over_) return;
  poller.watch_stream(link_->fd(), link_->has_unsent());
  poller.watch(lifeline_.get(), POLLRDHUP);
  workers_.watch(poller);
}

Time Relay::do_background_work(Time now) {
  if (is_over_) return kNever;
  read_driver();
  workers_.read_agent();
  if (!workers_.has_agent()) end("its agent has ended");
  if (link_->has_ended() || reactor_.was_ready(lifeline_.get())) {
    char byte = 0;
    const bool is_cut_off =
        ::recv(lifeline_.get(), &byte, 1, MSG_DONTWAIT) < 0 && errno != EAGAIN && errno != ECONNRESET;
    end(is_cut_off ? "it was cut off from the driver, so its workers were ended" : "");
  }
  if (now >= replies_due_) send_replies();
  allocator_->trim_if_due(now);
  // Another thread's frame may be left waiting for room while this one sleeps.
  return std::min(replies_due_, now + limits::kHousekeeping);
}

bool Relay::settle() {
  if (!is_over_) link_->flush();
  return true;
}

void Relay::read_driver() {
  const auto handle = [this]<class Message>(Message& message) {
    if constexpr (requires { on(std::move(message)); }) {
      on(std::move(message));
    } else {
      workers_.tell_agent(message);
    }
  };
  try {
    while (!is_over_ && link_->receive(frame_)) {
      auto message = wire::decode<ToRelay>(frame_);
      std::visit(handle, message);
    }
  } catch (const Error& error) {
    end(error.what());
  }
}

void Relay::on(Fanout message) {
  if (message.ranks.size() > 1) unanswered_[message.invoke.call] = message.ranks.size();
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
  if (holds<Drop, FromSequencer>(message.frame)) unanswered_.erase(message.frame.call);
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

void Relay::on(const HostAddress& message) {
  objects_->name_host(message.host, message.name);
  if (message.address.empty()) objects_->give_up_on(message.host, "that host was lost");
  const std::scoped_lock lock(mutex_);
  addresses_[message.host] = message;
}

void Relay::on(Goodbye message) {
  workers_.tell_agent(message);
  end("");
}

void Relay::on_frame(WorkerId from, wire::Frame& frame) {
  // A result waits a moment for the rest of its call's, so that the driver gets them in one frame.
  const bool is_result = holds<Returned, ToSequencer>(frame);
  bool can_wait = false;
  if (const auto call = unanswered_.find(frame.call);
      call != unanswered_.end() && (is_result || holds<Raised, ToSequencer>(frame))) {
    can_wait = --call->second > 0 && is_result;
    if (call->second == 0) unanswered_.erase(call);
  }
  replies_.replies.push_back({.worker = from, .frame = std::move(frame)});
  frame = {};
  replies_due_ = can_wait ? std::min(replies_due_, Clock::now() + limits::kReplyGathering) : Time::min();
}

void Relay::send_replies() {
  replies_due_ = kNever;
  if (!replies_.replies.empty()) link_->send_later(wire::encode(FromRelay(std::exchange(replies_, {}))));
}

void Relay::on_news(const FromAgent& news) {
  send_replies();
  if (const auto* exited = std::get_if<WorkerExited>(&news)) {
    unanswered_.clear();
    WorkerExited passed_on = *exited;
    passed_on.exit.host_lost = !workers_.has_agent();
    link_->send_later(wire::encode(FromRelay(std::move(passed_on))));
  } else if (const auto* probed = std::get_if<Probed>(&news)) {
    link_->send_later(wire::encode(FromRelay(*probed)));
  } else if (std::holds_alternative<Leaving>(news)) {
    link_->send_later(wire::encode(FromRelay(Leaving{})));
  }
}

}  // namespace shoal::rpc
