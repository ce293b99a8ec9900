#include "shoal/wire/bulk_connection.h"

#include <array>
#include <system_error>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::wire {

BulkConnection::BulkConnection(std::uint32_t host, sys::Socket socket, Duration patience, Find find)
    : host_(host), stream_(std::move(socket)), patience_(patience), find_(std::move(find)) {
  stream_.keep_alive(patience);
}

void BulkConnection::check_for_silence() const {
  if (is_owed() && stream_.silence() >= patience_)
    throw Error(concat("it has not answered for ", time_span(patience_)));
}

void BulkConnection::ask(std::shared_ptr<const Mirror> mirror, memory::Extent part) {
  questions_.push_back({.kind = static_cast<std::uint64_t>(Kind::kQuestion),
                        .number = mirror->ref().extent.offset,
                        .part = part});
  asked_.push_back({.mirror = std::move(mirror), .part = part});
}

void BulkConnection::watch(sys::Poller& poller) const {
  poller.watch_stream(fd(), sending_ || !questions_.empty() || !owed_.empty());
}

void BulkConnection::move() {
  constexpr int kMessagesAtOnce = 8;  // so that the object manager's other connections get theirs
  for (int count = 0; count < kMessagesAtOnce && receive_one();) ++count;
  for (int count = 0; count < kMessagesAtOnce && send_one();) ++count;
}

bool BulkConnection::transfer(Message& message, bool sends) {
  const std::span body = message.body.bytes;
  std::array parts{sys::part(&message.header, sizeof(Header)), sys::part(body.data(), body.size())};
  const auto moved = sends ? stream_.send(parts, message.moved) : stream_.receive(parts, message.moved);
  if (moved.failed)
    throw Error(moved.error == 0 ? "it has ended" : std::generic_category().message(moved.error));
  message.moved += moved.bytes;
  return message.is_whole();
}

bool BulkConnection::send_one() {
  if (!sending_ && !questions_.empty()) {
    sending_ = {.header = questions_.front()};
    questions_.pop_front();
  } else if (!sending_ && !owed_.empty()) {
    sending_ = {.header = owed_.front()};
    owed_.pop_front();
    const auto [offset, size] = sending_->header.part;
    const memory::Blob blob = find_(sending_->header.number);
    const bool is_there = !blob.empty() && offset <= blob.size() && size <= blob.size() - offset;
    sending_->header.kind = static_cast<std::uint64_t>(is_there ? Kind::kBytes : Kind::kGone);
    if (is_there) {
      sending_->body = blob.view();
      sending_->body.bytes = sending_->body.bytes.subspan(offset, size);
    }
  }
  if (!sending_ || !transfer(*sending_, true)) return false;
  sending_.reset();
  return true;
}

bool BulkConnection::receive_one() {
  if (receiving_.moved < sizeof(Header)) {
    if (!transfer(receiving_, false)) return false;
    take_header();
  }
  if (!receiving_.is_whole() && !transfer(receiving_, false)) return false;
  if (std::exchange(receiving_, {}).header.kind == static_cast<std::uint64_t>(Kind::kQuestion)) return true;
  const Question answered = std::move(asked_.front());
  asked_.pop_front();
  if (trouble_.empty()) {
    answered.mirror->note_arrived(answered.part);
  } else {
    answered.mirror->note_failed(answered.part, std::exchange(trouble_, {}));
  }
  return true;
}

void BulkConnection::take_header() {
  const Header& header = receiving_.header;
  if (header.kind == static_cast<std::uint64_t>(Kind::kQuestion)) {
    owed_.push_back(header);
    return;
  }
  if (asked_.empty() || asked_.front().part.size != header.part.size)
    throw Error("it sent what nobody had asked for");
  // A mirror holds its original through the links, so that goes only when its host has closed them.
  if (header.kind != static_cast<std::uint64_t>(Kind::kBytes)) throw Error("it is leaving the run");
  try {
    receiving_.body = asked_.front().mirror->room_for(asked_.front().part);
  } catch (const Error& error) {
    trouble_ = error.what();
    receiving_.body = memory::Blob(std::string(header.part.size, '\0')).view();
  }
}

void BulkConnection::fail(const std::string& trouble) {
  for (const Question& question : std::exchange(asked_, {}))
    question.mirror->note_failed(question.part, trouble);
}

}  // namespace shoal::wire
