#pragma once

#include <deque>
#include <optional>

#include "shoal/agent/child_links.h"
#include "shoal/agent/clock_sync.h"

namespace shoal::agent {

// A host's way to the head. It carries this host's messages, once each and in order however the tree changes,
// and passes on what goes between the head and the hosts below.
class ParentLink {
 public:
  ParentLink(rpc::HostId host, ChildLinks& children) : host_(host), children_(&children) {}

  void connect(rpc::HostId parent, sys::Socket socket);
  void read(Time now);
  // Sends what is due. Returns when to come again.
  Time flush(Time now);
  void watch(sys::Poller& poller) const;

  // It leaves at the next flush.
  void send(const ToHead& message);
  // Whether less than the window, and `extra`, is without a receipt.
  [[nodiscard]] bool has_room(std::size_t extra = 0) const { return kept_bytes_ < notice_.window() + extra; }
  [[nodiscard]] bool is_all_received() const { return kept_.empty(); }

  [[nodiscard]] const Notice& notice() const { return notice_; }
  [[nodiscard]] const std::vector<Fetch>& fetches() const { return fetches_; }
  [[nodiscard]] Time last_receipt() const { return last_receipt_; }
  [[nodiscard]] std::optional<Duration> clock_offset() const { return clock_.offset(); }
  [[nodiscard]] bool is_connected() const { return socket_.has_value(); }
  // Set if the connection has ended and no other will come. It says how the run ends here.
  [[nodiscard]] const std::optional<std::string>& ending() const { return ending_; }
  // Set if it has ended, and the relay should find another parent.
  std::optional<rpc::LostParent> take_loss() { return std::exchange(loss_, std::nullopt); }

 private:
  void read_parent(Time now);
  void on(Receipts receipts, Time now);
  void resend();
  void gather(Parcel parcel, Time due);

  rpc::HostId host_;
  ChildLinks* children_;
  rpc::HostId parent_ = rpc::kDriversHost;
  std::optional<sys::PacketSocket> socket_;
  std::optional<std::string> ending_;
  std::uint32_t connections_ = 0;
  std::optional<rpc::LostParent> loss_;
  ClockSync clock_;
  Notice notice_;
  std::vector<Fetch> fetches_;
  Time last_receipt_;
  bool children_have_more_ = false;

  std::uint32_t way_ = 0;
  std::uint64_t last_number_ = 0;
  std::deque<Parcel> kept_;
  std::size_t kept_bytes_ = 0;

  Parcels gathered_;
  std::size_t gathered_bytes_ = 0;
  Time gathered_due_ = kNever;
};

}  // namespace shoal::agent
