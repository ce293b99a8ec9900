#include "shoal/agent/child_links.h"

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::agent {

void ChildLinks::add(rpc::HostId host, sys::Socket socket) {
  sys::PacketSocket added(std::move(socket));
  if (Link* link = find_in(links_, host)) {
    link->replaced.push_back(std::exchange(link->socket, std::move(added)));
  } else {
    links_.emplace(host, Link{.socket = std::move(added)});
  }
}

ChildLinks::Arrivals ChildLinks::read(std::optional<Duration> clock_offset) {
  Arrivals arrivals;
  for (auto& [child, link] : links_) {
    read(child, link, arrivals);
    if (clock_offset && std::exchange(link.wants_time, false)) {
      const Duration time = Clock::now().time_since_epoch() + *clock_offset;
      link.socket.send(rpc::to_packet(ToChild(TellTime{time.count()})));
    }
    if (!link.socket.closed()) continue;
    arrivals.closed.push_back(child);
    const std::string& trouble = link.socket.trouble();
    if (trouble.empty()) continue;
    console_->say(concat("the link from the agent of host ", child, " failed: ", trouble));
    damaged_.push_back({.host = child, .description = concat("its agent's link failed: ", trouble)});
  }
  for (const rpc::HostId child : arrivals.closed) links_.erase(child);
  return arrivals;
}

void ChildLinks::read(rpc::HostId child, Link& link, Arrivals& arrivals) {
  link.socket.flush();
  for (std::size_t bytes = 0; const auto packet = link.socket.receive();) {
    link.replaced.clear();
    auto message = rpc::from_packet<ToParent>(*packet);
    auto* batch = std::get_if<Parcels>(&message);
    if (batch == nullptr) {
      link.wants_time = true;
      continue;
    }
    for (Parcel& parcel : batch->parcels) {
      // A straggler from a host's old way must not turn its receipts back there.
      if (Route& route = routes_[parcel.host]; parcel.way >= route.way)
        route = {.child = child, .way = parcel.way};
      arrivals.parcels.push_back(std::move(parcel));
    }
    bytes += packet->bytes.size();
    if (bytes < limits::kGatheredBytes) continue;
    arrivals.has_more = true;
    break;
  }
}

void ChildLinks::send(Receipts receipts) {
  std::map<rpc::HostId, std::vector<Receipt>> shares;
  for (Receipt& receipt : receipts.receipts) {
    if (receipt.is_lost && links_.erase(receipt.host) > 0) continue;
    if (const Route* route = find_in(routes_, receipt.host))
      shares[route->child].push_back(std::move(receipt));
  }
  for (auto& [child, link] : links_) {
    if (!receipts.is_for_all && !shares.contains(child)) continue;
    link.socket.send(rpc::to_packet(ToChild(Receipts{.notice = receipts.notice,
                                                     .is_for_all = receipts.is_for_all,
                                                     .receipts = std::move(shares[child])})));
  }
}

void ChildLinks::ask_to_resend() {
  for (auto& [child, link] : links_) link.socket.send(rpc::to_packet(ToChild(Resend{})));
}

void ChildLinks::watch(sys::Poller& poller) const {
  for (const auto& [child, link] : links_) link.socket.watch(poller);
}

}  // namespace shoal::agent
