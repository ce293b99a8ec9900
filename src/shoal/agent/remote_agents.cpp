#include "shoal/agent/remote_agents.h"

#include <algorithm>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::agent {

RemoteAgents::RemoteAgent& RemoteAgents::at(rpc::HostId host) {
  const auto [entry, is_new] = remotes_.try_emplace(host);
  if (is_new) {
    entry->second.number = host;
    ++present_;
  }
  return entry->second;
}

void RemoteAgents::add(rpc::HostId host, std::string name, Time now) {
  RemoteAgent& remote = at(host);
  remote.name = std::move(name);
  if (remote.latest.at == Time{}) remote.latest.at = now;
  ++changes_;
}

void RemoteAgents::expect(rpc::Placed worker) {
  if (worker.worker >= hosts_of_workers_.size()) hosts_of_workers_.resize(worker.worker + 1);
  hosts_of_workers_[worker.worker] = worker.host;
  RemoteAgent& remote = at(worker.host);
  if (worker.worker > remote.latest.report.newest) remote.expected.push_back(std::move(worker));
  ++changes_;
}

void RemoteAgents::lose(rpc::HostId host, std::string description, Time now) {
  RemoteAgent& remote = at(host);
  note_gone(remote);
  remote.loss = std::move(description);
  remote.lost_at = now;
  ++changes_;
  ++deaths_;
}

void RemoteAgents::note_gone(RemoteAgent& remote) {
  if (!std::exchange(remote.is_present, false)) return;
  --present_;
  unheard_.erase(remote.number);
  unexamined_.erase(remote.number);
  give_up_fetches(remote);
}

Time RemoteAgents::read(Time now) {
  flush_journals(now);
  ChildLinks::Arrivals arrivals = children_->read(Duration::zero());
  for (Parcel& parcel : arrivals.parcels) take(std::move(parcel), now);
  for (const rpc::HostId host : arrivals.closed) {
    if (at(host).parent == rpc::kDriversHost) note_gone(at(host));  // or it has moved
  }
  note_room_for_journals();
  return arrivals.has_more ? now : kNever;
}

void RemoteAgents::take(Parcel parcel, Time now) {
  RemoteAgent& remote = at(parcel.host);
  receipts_due_.insert(parcel.host);
  // Any other is a repeat, or follows a loss and will come again.
  if (parcel.number != remote.received + 1) return;
  remote.received = parcel.number;
  remote.heard_at = now;
  std::visit([&]<class Message>(Message&& message) { on(remote, std::forward<Message>(message), now); },
             rpc::from_packet<ToHead>({.bytes = std::move(parcel.bytes), .fds = {}}));
  if (remote.latest.report.is_ending) last_words_at_ = now;
}

void RemoteAgents::on(RemoteAgent& remote, Hello message, Time /*now*/) {
  remote.parent = message.through;
  // Its connection to this agent may have ended only because it moved.
  if (remote.loss.empty() && !remote.has_said_farewell && !std::exchange(remote.is_present, true)) ++present_;
  if (remote.parent != rpc::kDriversHost && !std::exchange(notice_.is_deep, true)) is_notice_due_ = true;
}

void RemoteAgents::on(RemoteAgent& remote, const Lines& message, Time now) {
  printing_.insert(remote.number);
  notice_.printing_hosts = std::max(notice_.printing_hosts, static_cast<std::uint32_t>(printing_.size()));
  for (const Console::Message& said : message.messages) console_->take(said, now);
}

void RemoteAgents::on(RemoteAgent& remote, Progress message, Time /*now*/) {
  remote.notes = std::move(message.notes);
}

void RemoteAgents::on(RemoteAgent& remote, HostReport message, Time now) {
  if (!remote.loss.empty()) return;  // its workers were lost, whatever it did with them since
  if (message.is_examination) {
    if (message.answers == notice_.examination && unexamined_.erase(remote.number) > 0)
      remote.examination = {.report = std::move(message), .at = now};
    return;
  }
  if (message.answers == 0) ++changes_;
  if (message.has_death) ++deaths_;
  if (message.answers == notice_.status) unheard_.erase(remote.number);
  if (message.answers != 0) remote.asked_at = unheard_.contains(remote.number) ? now : kNever;
  std::erase_if(remote.expected, [&](const rpc::Placed& one) { return one.worker <= message.newest; });
  remote.latest = {.report = std::move(message), .at = now};
}

void RemoteAgents::on(RemoteAgent& /*remote*/, const RecordPiece& message, Time /*now*/) {
  copies_.take(message);
}

void RemoteAgents::on(RemoteAgent& /*remote*/, const RecordRemoved& message, Time /*now*/) {
  copies_.take(message);
}

void RemoteAgents::on(RemoteAgent& remote, Fetched message, Time /*now*/) {
  if (OpenFetch* fetch = find_in(fetching_, message.number)) fetch->awaited.erase(remote.number);
}

void RemoteAgents::on(RemoteAgent& /*remote*/, JournalLines message, Time /*now*/) {
  if (journals_) {
    journals_->send({.bytes = std::move(message.bytes), .fds = {}});
  } else {
    has_dropped_journals_ = true;
  }
}

void RemoteAgents::on(RemoteAgent& remote, Farewell /*message*/, Time /*now*/) {
  remote.has_said_farewell = true;
  note_gone(remote);
}

void RemoteAgents::flush_journals(Time now) {
  if (!journals_) return;
  const std::size_t backlog = journals_->unsent_bytes();
  journals_->flush();
  journals_->receive();
  if (journals_->closed()) {
    has_dropped_journals_ = backlog > 0;
    journals_.reset();
  } else if (journals_->unsent_bytes() < backlog) {
    last_words_at_ = now;
  }
}

void RemoteAgents::note_room_for_journals() {
  const std::size_t room = notice_.takes_journals ? limits::kUnforwardedBytes : limits::kLargestWindow;
  const bool has_room = !journals_ || journals_->unsent_bytes() < room;
  if (std::exchange(notice_.takes_journals, has_room) != has_room) is_notice_due_ = true;
}

void RemoteAgents::flush() {
  if (!is_notice_due_ && receipts_due_.empty()) return;
  notice_.hosts = static_cast<std::uint32_t>(present_);
  const auto receipt_of = [this](rpc::HostId host) {
    const RemoteAgent& remote = remotes_.at(host);
    return Receipt{
        .host = host, .received = remote.received, .fetches = remote.fetches, .is_lost = remote.is_dropped};
  };
  children_->send({.notice = notice_,
                   .is_for_all = std::exchange(is_notice_due_, false),
                   .receipts = transformed(std::exchange(receipts_due_, {}), receipt_of)});
}

void RemoteAgents::do_housekeeping(Time now) {
  notice_.printing_hosts = static_cast<std::uint32_t>(std::exchange(printing_, {}).size());
  for (auto& [host, remote] : remotes_) {
    if (now >= std::max(remote.heard_at, remote.fetching_since) + limits::kHostReport)
      give_up_fetches(remote);
    // An agent that outlives its host daemon still has its records to hand over.
    if (!remote.loss.empty() && now >= std::max(remote.heard_at, remote.lost_at) + limits::kLastOutput &&
        !std::exchange(remote.is_dropped, true))
      receipts_due_.insert(host);
  }
}

void RemoteAgents::watch(sys::Poller& poller) const {
  if (journals_) journals_->watch(poller);
}

void RemoteAgents::ask(bool examine, Time now) {
  if (examine) {
    notice_.examination = ++last_examination_;
  } else {
    ++notice_.status;
  }
  is_notice_due_ = true;
  for (auto& [host, remote] : remotes_) {
    if (!remote.is_present) continue;
    (examine ? unexamined_ : unheard_).insert(host);
    if (!examine) remote.asked_at = std::min(remote.asked_at, now);
  }
}

void RemoteAgents::end_examination() {
  notice_.examination = 0;
  unexamined_.clear();
  for (auto& [host, remote] : remotes_) remote.examination.reset();
}

std::uint64_t RemoteAgents::fetch(Fetch fetch, Time now) {
  fetch.number = ++last_fetch_;
  std::map<rpc::HostId, std::vector<rpc::WorkerId>> shares;
  const std::vector<rpc::WorkerId> workers = std::exchange(fetch.workers, {});
  for (const rpc::WorkerId worker : workers) {
    if (worker < hosts_of_workers_.size()) shares[hosts_of_workers_[worker]].push_back(worker);
  }
  if (workers.empty()) {
    for (const auto& [host, remote] : remotes_) shares[host];
  }
  OpenFetch& open = fetching_[fetch.number];
  for (auto& [host, share] : shares) {
    RemoteAgent* remote = find_in(remotes_, host);
    if (remote == nullptr) continue;
    if (!remote->is_present || is_silent(*remote, false, now)) {
      open.passed_over.insert(host);
      continue;
    }
    if (!owes_fetch(*remote)) remote->fetching_since = now;
    remote->fetches.emplace_back(fetch).workers = std::move(share);
    open.asked.insert(host);
    open.awaited.insert(host);
    receipts_due_.insert(host);
  }
  return fetch.number;
}

bool RemoteAgents::owes_fetch(const RemoteAgent& remote) const {
  return std::ranges::any_of(remote.fetches, [&](const Fetch& fetch) {
    return fetching_.at(fetch.number).awaited.contains(remote.number);
  });
}

JsonObject RemoteAgents::outcome_of_fetch(std::uint64_t number) const {
  std::vector<std::string> incomplete;
  std::vector<std::string> unsettled;
  for (const rpc::HostId host : fetching_.at(number).passed_over) {
    const RemoteAgent& remote = remotes_.at(host);
    // In a flat run, one that has gone had kept nothing back.
    if (!remote.name || remote.has_said_farewell || !(notice_.is_deep || remote.is_present)) continue;
    incomplete.push_back(*remote.name);
    if (notice_.is_deep && !remote.is_dropped) unsettled.push_back(*remote.name);
  }
  return JsonObject().add("incomplete", incomplete).add("unsettled", unsettled);
}

void RemoteAgents::end_fetch(std::uint64_t number) {
  for (const rpc::HostId host : fetching_.at(number).asked) {
    std::erase_if(at(host).fetches, [number](const Fetch& fetch) { return fetch.number == number; });
    receipts_due_.insert(host);
  }
  fetching_.erase(number);
}

void RemoteAgents::give_up_fetches(RemoteAgent& remote) {
  for (const Fetch& fetch : remote.fetches) {
    OpenFetch& open = fetching_.at(fetch.number);
    if (open.awaited.erase(remote.number) > 0) open.passed_over.insert(remote.number);
  }
}

void RemoteAgents::note_ending() {
  if (!std::exchange(notice_.is_ending, true)) is_notice_due_ = true;
}

void RemoteAgents::say_what_is_missing() const {
  const auto late = std::ranges::count_if(
      remotes_, [](const auto& entry) { return entry.second.is_present && entry.second.received > 0; });
  if (late > 0)
    console_->say(concat("the logs and records of ", late, " of the hosts did not all come in time."));
  if (has_dropped_journals_ || (journals_ && journals_->has_unsent()))
    console_->say(
        "the last figures and episodes from other hosts are lost, since the driver did not take them.");
}

void RemoteAgents::add_progress_notes(std::vector<ProgressNote>& notes) const {
  for (const auto& [host, remote] : remotes_) {
    if (remote.is_present) notes.insert(notes.end(), remote.notes.begin(), remote.notes.end());
  }
}

void RemoteAgents::add_stages(std::vector<StartStage>& stages, Time now) const {
  for (const auto& [host, remote] : remotes_) {
    if (!remote.is_present) continue;
    for (const StartStage& stage : remote.latest.report.stages)
      stages.emplace_back(stage).age_ns += Duration(now - remote.latest.at).count();
  }
}

bool RemoteAgents::is_silent(const RemoteAgent& remote, bool examined, Time now) const {
  if (examined) return unexamined_.contains(remote.number);
  return remote.is_present && remote.asked_at <= now - limits::kHostReport;
}

// The host nearest the head, on this one's way there, that passes nothing on.
const RemoteAgents::RemoteAgent* RemoteAgents::blocker_of(const RemoteAgent& remote, bool examined,
                                                          Time now) const {
  constexpr int kDeepest = 64;  // stale news of parents might make a loop
  const RemoteAgent* blocker = nullptr;
  const RemoteAgent* above = &remote;
  for (int step = 0; step < kDeepest && (above = find_in(remotes_, above->parent)) != nullptr; ++step) {
    if (above == &remote || (above->is_present && !is_silent(*above, examined, now))) break;
    blocker = above;
  }
  return blocker;
}

JsonObject RemoteAgents::json_of(const RemoteAgent& remote, bool examined, Time now) const {
  const Heard& heard = examined && remote.examination ? *remote.examination : remote.latest;
  std::vector<JsonObject> workers = transformed(heard.report.workers, JsonObject::from_text);
  for (const rpc::Placed& one : remote.expected) {
    if (one.worker <= heard.report.newest) continue;
    JsonObject& json = workers.emplace_back();
    json.add("id", one.worker).add("origin", one.origin).add("mesh", one.mesh).add("rank", one.rank);
    json.add("phase", "waiting").add("detail", "for news from its host");
  }
  const bool silent = is_silent(remote, examined, now);
  JsonObject json;
  json.add("name", remote.name).add("number", remote.number).add("silent", silent);
  if (const RemoteAgent* blocker = silent ? blocker_of(remote, examined, now) : nullptr)
    json.add("behind", blocker->name.value_or(""));
  json.add("age", seconds_in(now - heard.at)).add("workers", workers);
  if (notice_.is_deep && !remote.has_said_farewell) json.add("keeps_records", true);
  if (!remote.loss.empty()) json.add("loss", remote.loss).add("lost_for", seconds_in(now - remote.lost_at));
  return json;
}

std::vector<JsonObject> RemoteAgents::json(bool examined, Time now) const {
  std::vector<JsonObject> hosts;
  for (const auto& [host, remote] : remotes_) {
    if (remote.name) hosts.push_back(json_of(remote, examined, now));
  }
  return hosts;
}

}  // namespace shoal::agent
