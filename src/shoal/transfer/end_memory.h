#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "shoal/base/clock.h"
#include "shoal/base/limits.h"
#include "shoal/base/noncopyable.h"
#include "shoal/base/published.h"
#include "shoal/sys/mapping.h"

namespace shoal::transfer {

// Names one push. Ends that count their pushes keep the series; others take a new one each time.
struct RoundId {
  std::uint64_t series = 0;
  std::uint64_t number = 0;
  bool operator==(const RoundId&) const = default;
};

enum class Stage : std::uint8_t {
  kAbsent,
  kRefused,  // it gave up before it was ready, so nobody writes anything
  kReady,
  kDone,
  kFailed,
};

struct Status {
  [[nodiscard]] bool has_ended() const { return stage != Stage::kAbsent && stage != Stage::kReady; }
  [[nodiscard]] Status given_up(std::string_view why) const;

  RoundId round{};
  RoundId baseline{};         // a receiver's: the push whose weights it still holds, untouched
  std::uint64_t version = 0;  // the last that it completed
  std::uint64_t named = 0;    // a sender's: the version that its user gave this push, if any
  std::uint32_t note_bytes = 0;
  std::uint32_t sample_bytes = 0;
  Stage stage = Stage::kAbsent;
  bool has_samples = false;        // a sender's: it has sampled all the shards that other senders hold too
  bool hears_upstream = false;     // a receiver's: the host before it in a chain can forward to it
  bool has_started = false;        // a sender's, across hosts: it has seen that every end is ready
  std::array<char, 212> reason{};  // why it gave up; cut to fit, padded with zeros
};

// A place in a ring starts with this, and has the segment's bytes from the next cache line on.
struct SegmentHeader {
  enum class Form : std::uint8_t { kWhole, kDelta, kInTensor };
  static constexpr std::size_t kBytes = 64;

  std::uint64_t delta_bytes;
  Form form;
};

struct Address {
  pid_t pid = 0;
  int fd = -1;
  std::uint64_t token = 0;  // proves that the file is the right one
};

// The shared memory of one end of a weight channel. Its owner alone writes it, but for the bell and for what
// arrives from other hosts.
class EndMemory : NonCopyable {
 public:
  EndMemory();
  // Throws an Error if the owner is gone, or shares no memory with this process.
  explicit EndMemory(const Address& address);
  ~EndMemory();

  [[nodiscard]] const Address& address() const { return address_; }
  // For its owner: tells peers not to wait for it.
  void close() const { header().closed.store(true); }
  // Whether its owner has ended or closed it. This takes a few system calls.
  [[nodiscard]] bool is_abandoned() const;

  // The last two rounds are kept, since one end may begin the next while another is still in this one.
  [[nodiscard]] Published<Status>& status(RoundId round) const {
    return header().statuses.at(round.number % 2);
  }
  // How far a sender has written a ring, by its lane; or a receiver has read one, by its sender.
  [[nodiscard]] std::atomic<std::uint64_t>& position(std::size_t lane) const {
    return header().positions.at(lane);
  }
  // How far a receiver's ring has been filled from a sender on another host.
  [[nodiscard]] std::atomic<std::uint64_t>& arrived(std::size_t source) const {
    return header().arrived.at(source);
  }
  // Whether a receiver reads in place what this sender offers to lend. It is set before it is ready.
  [[nodiscard]] std::atomic<bool>& borrows(std::size_t source) const { return header().borrows.at(source); }
  [[nodiscard]] std::byte* rings() const { return memory_.data() + kRingsAt; }
  void reserve_rings(std::size_t from, std::size_t bytes) const {
    sys::reserve(file_, kRingsAt + from, bytes);
  }
  [[nodiscard]] std::string_view note(std::size_t bytes) const { return read(kNote, bytes); }
  void write_note(std::string_view note) const { write(kNote, note); }
  [[nodiscard]] std::string_view samples(std::size_t bytes) const { return read(kSamples, bytes); }
  void write_samples(std::string_view samples) const { write(kSamples, samples); }

  void ring() const;
  // How often it has rung. Read this before looking at what a wait is for.
  [[nodiscard]] std::uint32_t rung() const { return header().bell.load(); }
  void wait(std::uint32_t rung, Time deadline, Duration spin) const;

 private:
  static constexpr std::size_t kLanes = 2 * limits::kWeightPeers;

  struct Header {
    std::uint64_t token;
    std::atomic<bool> closed;
    std::array<Published<Status>, 2> statuses;
    alignas(64) std::atomic<std::uint32_t> bell;
    std::atomic<std::uint32_t> sleepers;
    alignas(64) std::array<std::atomic<std::uint64_t>, kLanes> positions;
    std::array<std::atomic<std::uint64_t>, limits::kWeightPeers> arrived;
    std::array<std::atomic<bool>, limits::kWeightPeers> borrows;
  };

  struct Area {
    std::size_t at;
    std::size_t bytes;
    std::string_view contents;  // for a message
  };

  static constexpr Area kNote{
      .at = 256 * limits::kKiB, .bytes = limits::kNoteBytes, .contents = "the list of shared tensors"};
  static constexpr Area kSamples{.at = kNote.at + kNote.bytes,
                                 .bytes = limits::kSampleBytes,
                                 .contents = "the samples of replicated tensors"};
  static constexpr std::size_t kRingsAt = kSamples.at + kSamples.bytes;
  static constexpr std::size_t kBytes = kRingsAt + (kLanes * limits::kSmallestRing);
  static_assert(sizeof(Header) <= kNote.at && 2 * limits::kStagingBytes <= kBytes - kRingsAt);

  [[nodiscard]] Header& header() const { return memory_.as<Header>(); }
  [[nodiscard]] std::string_view read(const Area& area, std::size_t bytes) const;
  void write(const Area& area, std::string_view bytes) const;

  sys::Fd file_;  // only the owner keeps it
  sys::Mapping memory_;
  Address address_;
};

}  // namespace shoal::transfer
