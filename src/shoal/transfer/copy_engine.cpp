#include "shoal/transfer/copy_engine.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "shoal/base/text.h"
#include "shoal/sys/thread.h"

namespace shoal::transfer {
namespace {

// A chain's rings must hold all that is on its way along it.
std::size_t ring_bytes_for(const layout::Holdings& holdings, std::size_t longest_chain) {
  const std::size_t lanes = std::max(holdings.sources.size(), holdings.targets.size());
  return std::clamp(std::bit_floor(limits::kStagingBytes / lanes), limits::kSmallestRing,
                    limits::kLargestRing * std::bit_ceil((longest_chain + 1) / 2));
}

const memory::Array& shard_of(const Shards& shards, const layout::Segment& segment, bool of_source) {
  const layout::Kind& kind = *(of_source ? segment.source_kind : segment.target_kind);
  const std::uint32_t shard = of_source ? segment.source_shard : segment.target_shard;
  if (shard >= shards.size() || shards[shard].shape != kind.shards[shard].extent ||
      shards[shard].strides.size() != kind.shape.size() || shards[shard].item_size != kind.item_size)
    throw BadInput("a tensor is not as it was planned");
  return shards[shard];
}

}  // namespace

CopyEngine::CopyEngine(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes)
    : plan_(std::move(plan)), given_ring_bytes_(ring_bytes), steady_(plan_->tensors()) {
  if (!plan_->faults().empty()) throw BadInput("a plan with faults cannot be run");
  const layout::Holdings& holdings = plan_->holdings();
  if (std::max(holdings.sources.size(), holdings.targets.size()) > limits::kWeightPeers) {
    throw BadInput(concat("a channel has at most ", limits::kWeightPeers,
                          " source ranks and as many layouts of targets, and this one has ",
                          holdings.sources.size(), " and ", holdings.targets.size()));
  }
}

void CopyEngine::meet(std::shared_ptr<const EndMemory> own, Peers peers) {
  ring_bytes_ =
      given_ring_bytes_ > 0 ? given_ring_bytes_ : ring_bytes_for(plan_->holdings(), peers.longest_chain);
  segment_bytes_ = ring_bytes_ / limits::kSegmentsPerRing;
  if (peers.longest_chain > 1) segment_bytes_ = std::min(segment_bytes_, limits::kForwardedSegment);
  rendezvous_ = std::make_unique<Rendezvous>(std::move(own), std::move(peers));
  on_new_peers_or_arrays();
}

void CopyEngine::disconnect() const {
  if (rendezvous_ && rendezvous_->io() != nullptr) rendezvous_->io()->stop();
}

void CopyEngine::begin(RoundId round) {
  passing_.clear();
  lanes_.clear();
  bytes_moved_ = 0;
  failure_ = nullptr;
  rendezvous().begin(round);
}

void CopyEngine::bind_steady(std::vector<Shards> tensors) {
  steady_ = std::move(tensors);
  steady_.resize(plan_->tensors());
  on_new_peers_or_arrays();
}

void CopyEngine::bind(std::uint32_t tensor, Shards shards) { passing_[tensor] = std::move(shards); }

const Shards& CopyEngine::shards_of(std::uint32_t tensor) const {
  const auto passing = passing_.find(tensor);
  return passing == passing_.end() ? steady_[tensor] : passing->second;
}

void CopyEngine::reserve_rings(std::size_t count) {
  if (count * ring_bytes_ <= reserved_bytes_) return;
  rendezvous().own().reserve_rings(0, count * ring_bytes_);
  reserved_bytes_ = count * ring_bytes_;
}

layout::Segments CopyEngine::segments_of(std::uint32_t source, std::uint32_t target) const {
  return {*plan_, source, target, segment_bytes_ - SegmentHeader::kBytes};
}

void CopyEngine::add_lane(std::uint32_t source, std::uint32_t target, std::byte* ring) {
  lanes_.push_back(
      {.segments = ring != nullptr ? segments_of(source, target) : layout::Segments(), .ring = ring});
  skip_idle_tensors(lanes_.size() - 1);
}

memory::Array CopyEngine::part_of(const Shards& shards, const layout::Segment& segment, bool of_source) {
  return shard_of(shards, segment, of_source).part(of_source ? segment.from : segment.to, segment.extent);
}

std::byte* CopyEngine::run_of(const Shards& shards, const layout::Segment& segment, bool of_source) {
  const memory::Array& shard = shard_of(shards, segment, of_source);
  return shard.is_packed(segment.extent) ? shard.at(of_source ? segment.from : segment.to) : nullptr;
}

memory::Array CopyEngine::packed(const layout::Segment& segment, std::byte* place) {
  const memory::Array shape{.item_size = segment.target_kind->item_size,
                            .shape = segment.extent,
                            .strides = std::vector<std::ptrdiff_t>(segment.extent.size())};
  return shape.packed_at(place);
}

memory::Cast CopyEngine::cast_of(const layout::Segment& segment) {
  return {.to = memory::float_named(segment.target_kind->dtype),
          .from = memory::float_named(segment.source_kind->dtype)};
}

std::uint32_t CopyEngine::next_tensor() const {
  std::uint32_t next = kNoTensor;
  for (const Lane& lane : lanes_) {
    if (const layout::Segment* segment = lane.segments.current()) next = std::min(next, segment->tensor);
  }
  return next;
}

void CopyEngine::skip_idle_tensors(std::size_t index) {
  layout::Segments& segments = lanes_[index].segments;
  while (segments.current() != nullptr && way_of(index, segments.current()->tensor) == Way::kNone)
    segments.skip_tensor();
}

// Small segments go together, so that they cost one wake-up.
void CopyEngine::fill(std::size_t index, std::uint32_t end, Batch& batch) {
  Lane& lane = lanes_[index];
  if (lane.segments.current() == nullptr) return;
  const std::uint64_t limit = limit_of(index);
  for (std::size_t bytes = 0; bytes < segment_bytes_ / 2;) {
    const layout::Segment* segment = lane.segments.current();
    if (segment == nullptr || segment->tensor >= end) return;
    const std::size_t size = SegmentHeader::kBytes + sys::round_up(segment->bytes(), SegmentHeader::kBytes);
    std::byte* place = nullptr;
    std::uint64_t start = lane.claimed;
    if (way_of(index, segment->tensor) == Way::kRing) {
      // It must fit after a gap at the ring's end, and beside what a reader has not yet told of.
      if (size > ring_bytes_ / limits::kRingQuarters)
        throw BadInput("a tensor's elements are too large to move");
      if ((start % ring_bytes_) + size > ring_bytes_) start = sys::round_up(start, ring_bytes_);
      if (start + size > limit) return;
      place = lane.ring + (start % ring_bytes_);
      lane.claimed = start + size;
    }
    batch.jobs.push_back({.segment = *segment,
                          .place = place,
                          .start = start,
                          .end = lane.claimed,
                          .earlier = lane.claimed_bytes});
    lane.claimed_bytes += segment->bytes();
    bytes_covered_ += segment->bytes();
    bytes += size;
    lane.segments.advance();
    skip_idle_tensors(index);
  }
}

bool CopyEngine::claim(std::uint32_t end, Batch& batch) {
  batch.jobs.clear();
  for (std::size_t tried = 0; tried < lanes_.size() && batch.jobs.empty(); ++tried) {
    batch.lane = next_lane_++ % lanes_.size();
    fill(batch.lane, end, batch);
  }
  if (batch.jobs.empty()) return false;
  batch.entry = &lanes_[batch.lane].open.emplace_back(lanes_[batch.lane].claimed, false);
  return true;
}

void CopyEngine::finish(const Batch& batch, std::size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    bytes_moved_ += bytes;
    batch.entry->second = true;
    for (auto& open = lanes_[batch.lane].open; !open.empty() && open.front().second; open.pop_front())
      rendezvous().own().position(batch.lane).store(open.front().first, std::memory_order_release);
  }
  wake_readers_of_position(batch.lane);
}

void CopyEngine::serve_or_throw(std::uint32_t end, Time deadline, std::uint64_t enough) {
  Batch batch;
  std::vector<std::byte> scratch;
  for (Time now = Clock::now(); now < deadline; now = Clock::now()) {
    const std::uint32_t rung = rendezvous().own().rung();
    std::unique_lock lock(mutex_);
    if (failure_ || bytes_covered_ >= enough) return;
    if (claim(end, batch)) {
      lock.unlock();
      std::size_t bytes = 0;
      for (const Job& job : batch.jobs) bytes += work(batch.lane, job, scratch);
      finish(batch, bytes);
      continue;
    }
    if (next_tensor() >= end) return;
    const bool look_for_death = now >= next_check_;
    if (look_for_death) next_check_ = now + limits::kPeerCheck;
    for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
      if (lanes_[lane].segments.current() != nullptr) check_peers(lane, look_for_death);
    }
    const Time until = std::min(deadline, next_check_);
    lock.unlock();
    rendezvous().wait(rung, until);
  }
}

void CopyEngine::serve(std::uint32_t end, Time deadline, std::uint64_t enough) noexcept {
  try {
    serve_or_throw(end, deadline, enough);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
  // Other threads may be asleep, waiting for work that this one has just taken the last of.
  rendezvous().own().ring();
}

bool CopyEngine::move(std::uint32_t end, unsigned threads, Time deadline) {
  constexpr std::uint64_t kAll = std::numeric_limits<std::uint64_t>::max();
  bytes_covered_ = 0;
  next_check_ = Clock::now() + limits::kPeerCheck;
  serve(end, deadline, threads > 1 ? limits::kThreadedCopy : kAll);
  if (threads > 1 && bytes_covered_ >= limits::kThreadedCopy) {
    std::vector<std::thread> helpers;
    try {
      while (helpers.size() + 1 < threads)
        helpers.push_back(sys::start_thread("shoal-weights", [&] { serve(end, deadline, kAll); }));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): at the thread limit, the copy is only slower
    }
    serve(end, deadline, kAll);
    for (std::thread& helper : helpers) helper.join();
  }
  if (failure_) std::rethrow_exception(failure_);
  return next_tensor() >= end;
}

}  // namespace shoal::transfer
