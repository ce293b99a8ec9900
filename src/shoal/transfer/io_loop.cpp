#include "shoal/transfer/io_loop.h"

#include <algorithm>

#include "shoal/sys/thread.h"

namespace shoal::transfer {

IoLoop::IoLoop(std::shared_ptr<const EndMemory> own, Connections connections)
    : own_(std::move(own)), connections_(std::move(connections)) {
  thread_ = sys::start_thread("shoal-io", [this] { run(); });
}

IoLoop::~IoLoop() {
  stop();
  thread_.join();
}

void IoLoop::stop() {
  end_round();
  const std::scoped_lock lock(mutex_);
  stop_at_ = std::min(stop_at_, Clock::now() + limits::kLastSend);
  wake_.raise();
}

template <class Work>
void IoLoop::use(Connection* connection, const Work& work) {
  if (connection == nullptr || !connection->is_open()) return;
  try {
    work(*connection);
  } catch (const std::exception& error) {
    connection->break_off(error.what());
    own_->ring();
    wake_.raise();  // the handler may have to go round it
  }
}

void IoLoop::open(std::size_t peer, sys::Socket socket) {
  const std::scoped_lock lock(mutex_);
  if (stop_at_ != kNever) return;
  Connection& connection = *connections_.at(peer);
  connection.open(std::move(socket));
  for (const std::optional<Told>& told : told_) {
    if (told) connection.send_status(told->status, told->samples ? told->samples(peer) : "");
  }
  wake_.raise();
}

void IoLoop::begin_round(RoundId round) {
  const std::scoped_lock lock(mutex_);
  round_ = round;
  if (!checks_silence_) wake_.raise();
}

void IoLoop::end_round() {
  const std::scoped_lock lock(mutex_);
  round_.reset();
  handler_.reset();
  for (const auto& connection : connections_) use(connection.get(), std::mem_fn(&Connection::release_bodies));
}

// From the caller's thread, as send_now() is.
void IoLoop::tell(const Status& status, const SamplesFor& samples, std::shared_ptr<IoHandler> handler) {
  const std::scoped_lock lock(mutex_);
  std::optional<Told>& latest = told_.back();
  if (!latest || latest->status.round != status.round) told_.front() = std::exchange(latest, Told{});
  const bool are_news = samples && !latest->samples;
  latest->status = status;
  if (are_news) latest->samples = samples;
  for (std::size_t peer = 0; peer < connections_.size(); ++peer) {
    use(connections_[peer].get(), [&](Connection& open) {
      open.send_status(status, are_news ? samples(peer) : "");
      open.flush();
    });
  }
  if (handler) (handler_ = std::move(handler))->load();
  if (has_unsent()) wake_.raise();
}

void IoLoop::wake() { wake_.raise(); }

void IoLoop::send_now() {
  const std::scoped_lock lock(mutex_);
  load();
  if (has_unsent()) wake_.raise();
}

bool IoLoop::has_unsent() const {
  return std::ranges::any_of(connections_, [](const auto& one) { return one && one->has_unsent(); });
}

void IoLoop::run() {
  sys::Poller poller;
  Time next_check = Clock::now();
  std::unique_lock lock(mutex_);
  while (stop_at_ == kNever || (has_unsent() && Clock::now() < stop_at_)) {
    for (const auto& connection : connections_) {
      if (connection) connection->watch(poller);
    }
    poller.watch(wake_.fd().get());
    const Time until = std::min(stop_at_, checks_silence_ ? next_check : kNever);
    lock.unlock();
    poller.wait(until);
    lock.lock();
    if (poller.was_ready(wake_.fd().get())) wake_.clear();

    serve(poller, next_check);
    load();
  }
  for (const auto& connection : connections_) {
    if (connection) connection->close("this end was closed");
  }
  own_->ring();
}

void IoLoop::serve(const sys::Poller& poller, Time& next_check) {
  const bool is_due = Clock::now() >= next_check;
  if (is_due) next_check = Clock::now() + limits::kSilenceCheck;
  // It stays on for a while after a round, so that the next need not wake this thread.
  checks_silence_ = round_.has_value() || (checks_silence_ && !is_due);
  for (std::size_t peer = 0; peer < connections_.size(); ++peer) {
    use(connections_[peer].get(), [&](const Connection& connection) {
      if ((poller.events_of(connection.fd()) & ~POLLOUT) != 0) receive(peer);
      if (is_due && round_) connection.check_for_silence();
    });
  }
}

// The handler looks again after the flush, since it may have been waiting for the kernel to take something.
void IoLoop::load() {
  if (handler_) handler_->load();
  for (const auto& connection : connections_) use(connection.get(), std::mem_fn(&Connection::flush));
  if (handler_) handler_->load();
}

void IoLoop::receive(std::size_t peer) {
  Connection& connection = *connections_[peer];
  std::size_t budget = limits::kIoBudget;
  for (auto got = connection.receive(budget); got != Connection::Got::kNothing;
       got = connection.receive(budget)) {
    const bool is_whole = got == Connection::Got::kBody;
    if (connection.has_status_or_samples()) {
      if (is_whole) own_->ring();
    } else if (handler_ && connection.incoming() == round_) {
      if (is_whole) {
        handler_->take(peer, connection.message());
      } else {
        connection.put_body_at(handler_->place_for(peer, connection.message()));
      }
    }
  }
}

}  // namespace shoal::transfer
