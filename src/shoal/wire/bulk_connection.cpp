#include "shoal/wire/bulk_connection.h"

#include <array>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::wire {
namespace {

template <class T>
T pop(std::deque<T>& queue) {
  T first = std::move(queue.front());
  queue.pop_front();
  return first;
}

bool is_part_of(const BlobName& blob, memory::Extent part) {
  return blob.size <= limits::kRegionBytes && part.offset < blob.size && part.size > 0 &&
         part.size <= std::min<std::uint64_t>(limits::kFetchBytes, blob.size - part.offset);
}

}  // namespace

BulkConnection::BulkConnection(Owner& owner, std::uint32_t host, sys::Socket socket, Duration patience)
    : owner_(&owner), host_(host), stream_(std::move(socket)), patience_(patience) {
  stream_.keep_alive(patience);
}

void BulkConnection::check_for_silence() const {
  if (is_owed() && stream_.silence() >= patience_)
    throw Error(concat("it has not answered for ", time_span(patience_)));
}

void BulkConnection::ask(PartRequest request) {
  questions_.push_back({.question = ++last_question_, .blob = request.blob, .part = request.part});
  asked_.emplace_hint(asked_.end(), last_question_, std::move(request));
}

void BulkConnection::begin_closing() {
  if (std::exchange(is_closing_, true)) return;
  questions_.push_back({.kind = Kind::kNoMoreQuestions});
  last_used_ = Clock::now();
}

std::vector<PartRequest> BulkConnection::take_unanswered() {
  std::vector<PartRequest> requests;
  for (auto& [question, request] : std::exchange(asked_, {})) requests.push_back(std::move(request));
  return requests;
}

bool BulkConnection::has_unsent() const {
  return sending_ || !questions_.empty() || !owed_.empty() || !forwarded_.empty() || stream_.has_unsent();
}

void BulkConnection::watch(sys::Poller& poller) const { stream_.watch(poller, has_unsent()); }

void BulkConnection::move() {
  stream_.flush();
  constexpr int kMessagesAtOnce = 8;  // so that the object manager's other connections get theirs
  for (int received = 0; received < kMessagesAtOnce && receive_one();) ++received;
  forward_some();
  for (int sent = 0; sent < kMessagesAtOnce && send_one();) ++sent;
  forward_some();
  last_used_ = Clock::now();
}

bool BulkConnection::transfer(Message& message, bool sends) {
  static_assert(std::has_unique_object_representations_v<Header>);
  const std::span body = message.body.bytes;
  std::array parts{sys::part(&message.header, sizeof(Header)), sys::part(body.data(), body.size())};
  const auto moved = sends ? stream_.send(parts, message.moved) : stream_.receive(parts, message.moved);
  if (moved.failed) throw Error(moved.error == 0 ? "it has ended" : stream_.explain(moved.error));
  message.moved += moved.bytes;
  return message.is_whole();
}

BulkConnection::Message BulkConnection::answer_to(Header question, memory::View bytes) {
  question.kind = bytes.bytes.empty() ? Kind::kRefusal : Kind::kBytes;
  return {.header = question, .body = std::move(bytes)};
}

std::optional<BulkConnection::Message> BulkConnection::next_to_send() {
  if (!questions_.empty()) return Message{.header = pop(questions_)};
  forwarded_go_next_ = !forwarded_go_next_;
  if (!forwarded_.empty() && (forwarded_go_next_ || owed_.empty())) {
    const Header& header = forwarded_.front().header;
    Forwarding& source = forwarding_.at(header.blob.host);
    source.bytes -= header.part.size;
    if (source.bytes == 0 && source.waiting.empty()) forwarding_.erase(header.blob.host);
    return pop(forwarded_);
  }
  if (owed_.empty()) return std::nullopt;
  const Header question = pop(owed_);
  const memory::Blob blob = owner_->find(question.blob.number);
  if (blob.size() != question.blob.size) return answer_to(question, {});
  memory::View view = blob.view();
  view.bytes = view.bytes.subspan(question.part.offset, question.part.size);
  return answer_to(question, std::move(view));
}

bool BulkConnection::send_one() {
  if (!sending_) sending_ = next_to_send();
  if (!sending_ || !transfer(*sending_, true)) return false;
  sending_.reset();
  return true;
}

// No further ahead than the other end reads, so that parts do not pile up here.
void BulkConnection::forward_some() {
  for (auto& [host, source] : forwarding_) {
    while (!source.waiting.empty() && source.bytes < limits::kForwardingBytes) {
      const Header question = pop(source.waiting);
      source.bytes += question.part.size;
      owner_->forward(question.blob, question.part, [weak = weak_from_this(), question](memory::View bytes) {
        if (const auto self = weak.lock()) self->forwarded_.push_back(answer_to(question, std::move(bytes)));
      });
    }
  }
}

bool BulkConnection::receive_one() {
  if (receiving_.moved < sizeof(Header)) {
    if (!transfer(receiving_, false)) return false;
    take_header();
  }
  if (!receiving_.is_whole() && !transfer(receiving_, false)) return false;
  const Header header = std::exchange(receiving_, {}).header;
  if (header.kind == Kind::kBytes || header.kind == Kind::kRefusal) take_answer(header);
  return true;
}

void BulkConnection::take_header() {
  const Header& header = receiving_.header;
  if (header.kind == Kind::kNoMoreQuestions) {
    has_last_question_ = true;
    begin_closing();
    return;
  }
  if (header.kind == Kind::kQuestion) {
    if (!is_part_of(header.blob, header.part)) throw Error("it asked for a part that no value has");
    (header.blob.host == owner_->own_host() ? owed_ : forwarding_[header.blob.host].waiting)
        .push_back(header);
    return;
  }
  const auto asked = asked_.find(header.question);
  if (asked == asked_.end() || asked->second.part.size != header.part.size || header.kind > Kind::kRefusal)
    throw Error("it sent what nobody had asked for");
  if (header.kind == Kind::kRefusal) return;
  try {
    receiving_.body = asked->second.room();
  } catch (const Error& error) {
    trouble_ = error.what();
    receiving_.body = memory::Blob(std::string(header.part.size, '\0')).view();
  }
}

void BulkConnection::take_answer(const Header& header) {
  PartRequest request = std::move(asked_.extract(header.question).mapped());
  if (header.kind == Kind::kRefusal) {
    owner_->on_refused(host_, std::move(request));
  } else {
    request.done(std::exchange(trouble_, {}));
  }
}

}  // namespace shoal::wire
