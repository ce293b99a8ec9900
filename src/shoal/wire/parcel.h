// What the tree of hosts carries. Between the driver and each host there is one ordered stream of parcels
// each way, whichever hosts lie between the two.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shoal/memory/blob.h"

namespace shoal::wire {

struct Parcel {
  enum class Kind : std::uint8_t {
    kBytes,        // of the TreeLink between the two
    kCall,         // for some workers in a row
    kFeed,         // for one worker: the inputs of a call, if they come later
    kResults,      // of some workers in a row, with a length before each
    kSameResults,  // the same, if one value stands for all
    // The rest are no part of the stream, and may be lost.
    kExpect,   // so many ranks were sent this call as bytes
    kReplied,  // and so many have replied that way
    kConfirm,  // has only `confirmed` to say
    kRoute,    // the hosts from the driver's to this one. What is unconfirmed must be sent again.
  };

  std::uint64_t number = 0;     // in its stream, from 1
  std::uint64_t confirmed = 0;  // how many its sender has had of the opposite stream
  std::uint64_t call = 0;
  std::uint32_t host = 0;  // the end that is not the driver's
  std::uint32_t body = 0;  // its place among the batch's
  // Of the first of `ranks` workers, whose ids and call ranks both count up.
  std::uint32_t worker = 0;
  std::uint32_t call_rank = 0;
  std::uint32_t answers = 0;  // a bit for each of those that a call is for
  std::uint16_t ranks = 0;
  Kind kind = Kind::kBytes;
  std::uint8_t can_wait = 0;  // on its way up, for replies to travel with

  static constexpr std::size_t kMostRanks = 32;

  [[nodiscard]] bool is_in_stream() const { return kind < Kind::kExpect; }
  [[nodiscard]] bool asks_for_replies() const { return kind == Kind::kCall || kind == Kind::kExpect; }
  [[nodiscard]] bool has_replies() const {
    return kind == Kind::kResults || kind == Kind::kSameResults || kind == Kind::kReplied;
  }
};

// The parcels of one packet between a host and its parent. Those with equal bodies share one, so a call, or a
// result that all ranks agree on, crosses each hop once. Bodies lie on the heap.
class Batch {
 public:
  // False, with nothing added, if it is full. A parcel that shares a body fits even then.
  bool add(Parcel parcel, const memory::Blob& body);
  // Leaves it empty.
  std::string encode();
  // Throws an Error if the bytes make no sense.
  static Batch decode(std::string bytes);

  [[nodiscard]] std::vector<Parcel>& parcels() { return parcels_; }
  [[nodiscard]] const memory::Blob& body_of(const Parcel& parcel) const { return bodies_[parcel.body]; }
  [[nodiscard]] std::size_t size() const { return (parcels_.size() * sizeof(Parcel)) + body_bytes_; }

 private:
  std::vector<Parcel> parcels_;
  std::vector<memory::Blob> bodies_;
  std::size_t body_bytes_ = 0;
};

// One end of the two streams between the driver and a host. A host between them may die with parcels in its
// hands, so each is kept until the other end confirms it.
class ParcelStream {
 public:
  struct Kept {
    Parcel parcel;
    memory::Blob body;
  };

  // Fills in its number and what it confirms.
  void stamp(Parcel& parcel, const memory::Blob& body);
  // False unless it is the stream's next. One that comes too early will be sent again, with those before it.
  bool accept(const Parcel& parcel, const memory::Blob& body);

  // Whether the other end keeps so much that it should not wait for a parcel that goes there anyway.
  [[nodiscard]] bool owes_confirmation() const;
  [[nodiscard]] std::span<const Kept> unconfirmed() const { return std::span(kept_).subspan(confirmed_); }

 private:
  std::vector<Kept> kept_;
  std::size_t confirmed_ = 0;  // at its front, which have let go of their bodies
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::size_t owed_bytes_ = 0;
};

}  // namespace shoal::wire
