#pragma once

#include "shoal/transfer/copy_engine.h"
#include "shoal/transfer/imports.h"

namespace shoal::transfer {

// A target's end. A push is begin(), wait_for_offers(), accept(), start(), move() and finish(), with a tensor
// bound before it is moved.
class Receiver final : public CopyEngine {
 public:
  explicit Receiver(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes = 0);

  bool wait_for_offers(Time deadline);
  // What each sender said about its tensors on devices.
  [[nodiscard]] const std::vector<std::string>& about_devices() const { return about_devices_; }
  // `untouched` is whether the targets are still as the last push left them, so that a delta will do.
  // `declined` has the senders whose tensors on devices the caller cannot read there.
  // Throws an Error if the senders name a version that is not a new one.
  void accept(std::uint64_t version, bool untouched, const std::vector<std::uint32_t>& declined);
  // After accept(): whether every sender lends to it, and so leaves its core free.
  [[nodiscard]] bool reads_in_place() const;
  [[nodiscard]] bool hears_upstream() const { return status_.hears_upstream; }
  // Waits until every end is ready. Nothing is written before this returns true.
  bool start(Time deadline);
  void finish();

 private:
  [[nodiscard]] Way way_of(std::size_t lane, std::uint32_t tensor) const override;
  [[nodiscard]] std::uint64_t limit_of(std::size_t lane) const override;
  std::size_t work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) override;
  void wake_readers_of_position(std::size_t lane) const override;
  void check_peers(std::size_t lane, bool look_for_death) override;

  [[nodiscard]] bool borrows_from(std::size_t source) const { return rendezvous().own().borrows(source); }
  void refuse_unless_ready(const Peer& sender, bool look_for_death) const;
  // False if it lends nothing that this end can map.
  bool read_note(std::size_t source);
  void check_named_version(std::uint64_t latest) const;
  void begin_imports();
  // Which of a sender's lanes this end reads.
  [[nodiscard]] std::size_t lane_in(std::size_t source) const;

  std::vector<PeerMappings> mapped_;  // by sender
  std::vector<std::string> about_devices_;
  Status status_;
  RoundId baseline_;
  std::shared_ptr<Imports> imports_;
};

}  // namespace shoal::transfer
