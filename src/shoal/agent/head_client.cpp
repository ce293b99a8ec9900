#include "shoal/agent/head_client.h"

#include <unistd.h>

#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

std::optional<std::uint64_t> if_newer(std::uint64_t number, std::uint64_t& last) {
  if (number <= last) return std::nullopt;
  return last = number;
}

std::size_t size_of(const Console::Message& said) { return sizeof said + said.text.size(); }

}  // namespace

HeadClient::HeadClient(rpc::HostId host, const rpc::AgentOptions& options, Console& console,
                       ChildLinks& children)
    : host_(host), folds_output_(options.fold_output), console_(&console), link_(host, children) {
  console_->divert([this](Console::Message said) { hold(std::move(said)); });
  sys::RollingFile::divert([this](const sys::RollingFile::Change& change) { records_.take(change); });
  try {
    journal_socket_.open(options.folder, "journal.socket");
  } catch (const Error& error) {
    console.say(concat(error.what(), ". What workers there log is lost; set TMPDIR to a local disk."));
  }
}

HeadClient::~HeadClient() {
  console_->divert(nullptr);
  sys::RollingFile::divert(nullptr);
}

void HeadClient::hold(Console::Message said) {
  using Kind = Console::Message::Kind;
  const Time now = Clock::now();
  const Notice& notice = link_.notice();
  if (said.kind == Kind::kLine && said.source.fd == STDERR_FILENO && notice.is_deep)
    stderr_due_ = std::min(stderr_due_, now + limits::kParcelGathering);

  const bool is_rationed = notice.is_deep && folds_output_ && said.kind != Kind::kOwn;
  const double rate = limits::kLinesToHead / std::max(notice.printing_hosts, 1U);
  if (line_bytes_ >= limits::kUnforwardedBytes || (is_rationed && !line_allowance_.has_one(rate, now))) {
    if (said.kind == Kind::kLine) ++left_out_[{said.source.mesh, said.source.rank}];
    return;
  }
  if (is_rationed) line_allowance_.spend();
  line_bytes_ += size_of(said);
  lines_.push_back(std::move(said));
}

void HeadClient::read(Time now) {
  link_.read(now);
  if (!takes_journals()) return;  // so the workers wait
  for (std::string& lines : journal_socket_.take_packets()) {
    journal_bytes_ += lines.size();
    journals_.push_back(std::move(lines));
  }
}

void HeadClient::watch(sys::Poller& poller) const {
  link_.watch(poller);
  if (takes_journals()) journal_socket_.watch(poller);
}

std::optional<std::uint64_t> HeadClient::take_status_question() {
  return has_room_for_report() ? if_newer(link_.notice().status, last_status_) : std::nullopt;
}

std::optional<std::uint64_t> HeadClient::take_examination() {
  return if_newer(link_.notice().examination, last_examination_);
}

std::uint32_t HeadClient::seconds_between_turns() const {
  return std::max(1U, link_.notice().hosts / limits::kReportsPerSecond);
}

bool HeadClient::take_turn(Time now) {
  if (!has_room_for_report()) return false;
  count_left_out();
  if ((++seconds_ + host_) % seconds_between_turns() != 0) return false;
  if (link_.notice().is_deep) records_.want_tails("", "", limits::kRoutineTail, now);
  return true;
}

void HeadClient::count_left_out() {
  for (const auto& [source, count] : std::exchange(left_out_, {})) {
    lines_.push_back({.kind = Console::Message::Kind::kLeftOut,
                      .source = {.mesh = source.first, .rank = source.second},
                      .count = count});
    line_bytes_ += size_of(lines_.back());
  }
}

void HeadClient::report(HostReport report, Time now) {
  if (has_said_farewell_) return;
  send_waiting(now);
  link_.send(std::move(report));
}

void HeadClient::tell_progress(std::vector<ProgressNote> notes) {
  const ToHead message = Progress{std::move(notes)};
  std::string bytes = wire::encode(message).body;
  if (is_leaving_ || bytes == told_progress_ || !has_room_for_report()) return;
  told_progress_ = std::move(bytes);
  link_.send(message);
}

void HeadClient::note_death(rpc::WorkerId worker, Time now) {
  records_.want_tails(concat("worker-", worker, "."), "", limits::kLastWords, now);
}

void HeadClient::give_up_records(Time now) {
  records_.want_tails("", "", limits::kLastWords, now);
  keeps_records_ = false;
}

bool HeadClient::send_lines() {
  Lines batch;
  for (std::size_t bytes = 0; !lines_.empty() && bytes < limits::kSmallestWindow; lines_.pop_front()) {
    bytes += size_of(lines_.front());
    line_bytes_ -= size_of(lines_.front());
    batch.messages.push_back(std::move(lines_.front()));
  }
  if (batch.messages.empty()) return false;
  link_.send(std::move(batch));
  return true;
}

bool HeadClient::send_journals() {
  if (journals_.empty() || !link_.notice().takes_journals) return false;
  JournalLines batch;
  for (; !journals_.empty() && batch.bytes.size() < limits::kSmallestWindow; journals_.pop_front())
    batch.bytes += journals_.front();
  journal_bytes_ -= batch.bytes.size();
  link_.send(std::move(batch));
  return true;
}

bool HeadClient::send_record() {
  const std::optional<ToHead> message = records_.next(!keeps_records_ || !link_.notice().is_deep);
  if (message) link_.send(*message);
  return message.has_value();
}

void HeadClient::send_waiting(Time now) {
  if (now >= stderr_due_) {
    const bool may_send = stderr_allowance_.has_one(1.0 / seconds_between_turns(), now);
    stderr_due_ = may_send ? kNever : now + limits::kHousekeeping;
    if (may_send) {
      stderr_allowance_.spend();
      records_.want_tails("", ".log", limits::kStderrTail, now);
    }
  }
  // In turns, so that a flood of one kind holds up no other.
  static constexpr std::array kSenders{&HeadClient::send_lines, &HeadClient::send_record,
                                       &HeadClient::send_journals};
  for (std::size_t idle = 0; idle < kSenders.size() && link_.has_room();)
    idle = (this->*kSenders.at(sends_++ % kSenders.size()))() ? 0 : idle + 1;
}

bool HeadClient::has_new_fetch() const {
  return !link_.fetches().empty() && link_.fetches().back().number > records_.last_fetch();
}

Time HeadClient::act(Time now) {
  records_.set_fetches(link_.fetches(), now);
  if (is_leaving_) count_left_out();
  send_waiting(now);
  if (is_leaving_ && lines_.empty() && journals_.empty() && records_.is_empty() &&
      !std::exchange(has_said_farewell_, true))
    link_.send(Farewell{});
  return std::min(stderr_due_, link_.flush(now));
}

}  // namespace shoal::agent
