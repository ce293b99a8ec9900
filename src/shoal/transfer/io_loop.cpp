#include "shoal/transfer/io_loop.h"

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/thread.h"

namespace shoal::transfer {
namespace {

bool is_open(const std::shared_ptr<Connection>& connection) { return connection && connection->is_open(); }

// Of one that came as bytes, whose flags cannot yet be read as bools.
bool is_sound(const Status& status) {
  const auto is_flag = [](const bool& flag) { return *reinterpret_cast<const unsigned char*>(&flag) <= 1; };
  return status.stage <= Stage::kFailed && is_flag(status.borrows) && is_flag(status.has_started) &&
         is_flag(status.has_samples);
}

void expect_samples(Connection& connection) {
  if (connection.status().has_samples || connection.message().bytes > limits::kSampleBytes)
    throw Error("it sent damaged samples");
  connection.samples().resize(connection.message().bytes);
  connection.put_body_at(reinterpret_cast<std::byte*>(connection.samples().data()));
}

}  // namespace

IoLoop::IoLoop(std::shared_ptr<const EndMemory> own, RoundId round,
               std::vector<std::shared_ptr<Connection>> connections, std::shared_ptr<IoHandler> handler)
    : own_(std::move(own)),
      round_(round),
      connections_(std::move(connections)),
      handler_(std::move(handler)),
      arriving_(connections_.size()) {
  thread_ = sys::start_thread("shoal-io", [this] {
    try {
      run();
    } catch (const std::exception& error) {
      for (const auto& connection : connections_) {
        if (is_open(connection)) break_off(*connection, error.what());
      }
    }
    for (const auto& connection : connections_) {
      if (connection) connection->close();
    }
    handler_->load();  // so that nothing waits for peers that have gone
  });
}

IoLoop::~IoLoop() {
  is_stopping_ = true;
  wake();
  thread_.join();
}

void IoLoop::run() {
  sys::Poller poller;
  Time last_until = kNever;
  Time next_check = Clock::now() + limits::kSilenceCheck;
  while (std::ranges::any_of(connections_, is_open) && Clock::now() < last_until) {
    const bool is_stopping = is_stopping_;  // read first, so that the last status is told
    tell_status();
    if (is_stopping && !has_ended_) return;
    if (is_stopping) last_until = std::min(last_until, Clock::now() + limits::kLastStatus);
    if (!has_ended_) handler_->load();

    for (const auto& connection : connections_) {
      if (is_open(connection)) poller.watch_stream(connection->fd(), connection->has_unsent());
    }
    poller.watch(wake_.fd().get());
    poller.wait(std::min(last_until, next_check));
    if (poller.was_ready(wake_.fd().get())) wake_.clear();

    const bool look_for_silence = Clock::now() >= next_check;
    if (look_for_silence) next_check = Clock::now() + limits::kSilenceCheck;
    for (std::size_t peer = 0; peer < connections_.size(); ++peer) {
      if (is_open(connections_[peer]))
        serve(peer, poller.events_of(connections_[peer]->fd()), look_for_silence);
    }
  }
}

void IoLoop::tell_status() {
  const Published<Status>& published = own_->status(round_);
  if (has_ended_ || published.version() == told_version_) return;
  told_version_ = published.version();
  const Status status = published.load();
  if (status.round != round_) return;
  has_ended_ = status.has_ended();
  const auto* body = reinterpret_cast<const std::byte*>(&told_.emplace_back(status));
  const bool samples_are_new = status.has_samples && !std::exchange(has_told_samples_, true);
  const std::string_view samples = own_->samples(samples_are_new ? status.sample_bytes : 0);
  for (const auto& connection : connections_) {
    if (!is_open(connection)) continue;
    if (!samples.empty()) {
      connection->send({.bytes = status.sample_bytes, .kind = Message::Kind::kSamples},
                       reinterpret_cast<const std::byte*>(samples.data()));
    }
    connection->send({.bytes = sizeof(Status), .kind = Message::Kind::kStatus}, body);
    // Once the sender hears of it, another receiver may write in this one's stead.
    if (has_ended_ && connection->message().kind != Message::Kind::kStatus) connection->put_body_at(nullptr);
  }
}

void IoLoop::serve(std::size_t peer, short events, bool look_for_silence) {
  Connection& connection = *connections_[peer];
  try {
    if ((events & ~POLLOUT) != 0) receive(peer);
    if (connection.is_open() && (events & POLLOUT) != 0) connection.flush();
    if (connection.is_open() && look_for_silence) connection.check_for_silence();
  } catch (const Error& error) {
    break_off(connection, error.what());
  }
}

void IoLoop::receive(std::size_t peer) {
  Connection& connection = *connections_[peer];
  for (std::size_t budget = limits::kIoBudget; connection.is_open();) {
    const Connection::Got got = connection.receive(budget);
    if (got == Connection::Got::kNothing) return;
    const Message& message = connection.message();
    if (message.kind == Message::Kind::kSamples) {
      if (got == Connection::Got::kHead) expect_samples(connection);
    } else if (message.kind != Message::Kind::kStatus) {
      if (has_ended_) continue;
      if (got == Connection::Got::kHead) connection.put_body_at(handler_->place_for(peer, message));
      if (got == Connection::Got::kBody) handler_->take(peer, message);
    } else {
      receive_status(peer, got);
    }
  }
}

void IoLoop::receive_status(std::size_t peer, Connection::Got got) {
  Connection& connection = *connections_[peer];
  if (got == Connection::Got::kHead) {
    if (connection.message().bytes != sizeof(Status)) throw Error("it sent a damaged status");
    connection.put_body_at(reinterpret_cast<std::byte*>(&arriving_[peer]));
    return;
  }
  if (!is_sound(arriving_[peer])) throw Error("it sent a damaged status");
  if (arriving_[peer].has_ended()) connection.reset();  // which is what it waits for
  connection.set_status(arriving_[peer]);
  own_->ring();
}

void IoLoop::break_off(Connection& connection, std::string_view reason) const {
  connection.reset();
  Status status = connection.status().given_up(reason);
  status.round = round_;
  connection.set_status(status);
  own_->ring();
}

}  // namespace shoal::transfer
