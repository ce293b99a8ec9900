#pragma once

#include "shoal/transfer/copy_engine.h"
#include "shoal/transfer/imports.h"

namespace shoal::transfer {

// A target's end. A push is begin(), wait_for_offers(), accept(), start(), move() and finish(), with bind()
// before a tensor is moved.
class Receiver final : public CopyEngine {
 public:
  explicit Receiver(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes = 0);

  bool wait_for_offers(Time deadline);
  // What each sender said about its tensors on devices.
  [[nodiscard]] const std::vector<std::string>& about_devices() const { return about_devices_; }
  // `untouched` is whether the targets are still as the last push left them, so that a delta will do.
  void accept(std::uint64_t version, bool untouched, bool borrows_from_devices);
  // Waits until every end is ready. Nothing is written before this returns true.
  bool start(Time deadline);
  void finish();
  // After start(): whether every sender lends, and so leaves its core free.
  [[nodiscard]] bool reads_in_place() const;

 private:
  void reach_other_hosts() override;
  [[nodiscard]] Way way_of(std::size_t lane, std::uint32_t tensor) const override;
  [[nodiscard]] std::uint64_t limit_of(std::size_t lane) const override;
  std::size_t work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) override;
  void wake_readers_of_position(std::size_t lane) const override;
  void check_peers(std::size_t lane, bool look_for_death) override;

  std::vector<PeerMappings> mapped_;  // by sender
  std::vector<std::string> about_devices_;
  bool borrows_ = false;
  Status status_;
  RoundId baseline_;
  std::shared_ptr<Imports> imports_;
};

}  // namespace shoal::transfer
