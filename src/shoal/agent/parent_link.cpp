#include "shoal/agent/parent_link.h"

#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

bool is_awaited(const ToHead& message) {
  if (const auto* report = std::get_if<HostReport>(&message))
    return report->answers != 0 || report->has_death;
  return std::holds_alternative<Hello>(message) || std::holds_alternative<Fetched>(message) ||
         std::holds_alternative<Farewell>(message);
}

}  // namespace

void ParentLink::connect(rpc::HostId parent, sys::Socket socket) {
  parent_ = parent;
  ++connections_;
  socket_.emplace(std::move(socket));
  clock_.forget_question();
  resend();
}

void ParentLink::resend() {
  ++way_;
  for (Parcel& parcel : kept_) {
    parcel.way = way_;
    gather(parcel, Time::min());
  }
  send(Hello{parent_});
  children_->ask_to_resend();
}

void ParentLink::send(const ToHead& message) {
  Parcel& parcel = kept_.emplace_back(
      Parcel{.host = host_, .way = way_, .number = ++last_number_, .bytes = rpc::to_packet(message).bytes});
  kept_bytes_ += parcel.bytes.size();
  parcel.is_urgent = is_awaited(message) || !has_room();
  gather(parcel, Time::min());
}

void ParentLink::gather(Parcel parcel, Time due) {
  if (!socket_) return;  // its host sends it again
  gathered_bytes_ += parcel.bytes.size();
  gathered_due_ = std::min(gathered_due_, due);
  gathered_.parcels.push_back(std::move(parcel));
}

void ParentLink::read(Time now) {
  if (socket_) read_parent(now);
  ChildLinks::Arrivals arrivals = children_->read(clock_.offset());
  children_have_more_ = arrivals.has_more;
  for (Parcel& parcel : arrivals.parcels) {
    const Time due = parcel.is_urgent ? now : now + limits::kParcelGathering;
    gather(std::move(parcel), due);
  }
}

void ParentLink::read_parent(Time now) {
  sys::PacketSocket& socket = socket_.value();
  socket.flush();
  while (const auto packet = socket.receive()) {
    auto message = rpc::from_packet<ToChild>(*packet);
    if (auto* receipts = std::get_if<Receipts>(&message)) {
      on(std::move(*receipts), now);
    } else if (const auto* told = std::get_if<TellTime>(&message)) {
      clock_.hear(Duration(told->nanoseconds), Clock::now());
    } else {
      resend();
    }
  }
  if (!socket.closed()) {
    if (clock_.begin_asking(Clock::now())) socket.send(rpc::to_packet(ToParent(AskTime{})));
    return;
  }
  if (parent_ == rpc::kDriversHost) ending_ = "lost the agent of its driver's host";
  if (!socket.trouble().empty()) ending_ = concat("lost the link between two agents: ", socket.trouble());
  if (!ending_) loss_ = {.connection = connections_};
  socket_.reset();
}

void ParentLink::on(Receipts receipts, Time now) {
  notice_ = receipts.notice;
  for (const Receipt& receipt : receipts.receipts) {
    if (receipt.host != host_) continue;
    fetches_ = receipt.fetches;
    for (; !kept_.empty() && kept_.front().number <= receipt.received; kept_.pop_front()) {
      kept_bytes_ -= kept_.front().bytes.size();
      last_receipt_ = now;
    }
  }
  std::erase_if(receipts.receipts, [this](const Receipt& receipt) { return receipt.host == host_; });
  children_->send(std::move(receipts));
}

Time ParentLink::flush(Time now) {
  if (now >= gathered_due_ || gathered_bytes_ >= limits::kGatheredBytes) {
    const ToParent batch(std::exchange(gathered_, {}));
    if (socket_) socket_->send(rpc::to_packet(batch));
    gathered_bytes_ = 0;
    gathered_due_ = kNever;
  }
  return children_have_more_ ? now : gathered_due_;
}

void ParentLink::watch(sys::Poller& poller) const {
  if (socket_) socket_->watch(poller);
}

}  // namespace shoal::agent
