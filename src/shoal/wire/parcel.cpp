#include "shoal/wire/parcel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shoal/base/limits.h"
#include "shoal/wire/codec.h"

namespace shoal::wire {
namespace {

// Equal bodies come close together, so only the last few are looked at.
constexpr std::size_t kComparedBodies = 4;

bool are_equal(std::string_view left, std::string_view right) {
  return left.data() == right.data() || left == right;
}

}  // namespace

bool Batch::add(Parcel parcel, const memory::Blob& body) {
  const std::size_t oldest = bodies_.size() - std::min(bodies_.size(), kComparedBodies);
  std::size_t end = bodies_.size();
  while (end > oldest && !are_equal(bodies_[end - 1].heap_bytes(), body.heap_bytes())) --end;
  if ((end == oldest ? size() : parcels_.size() * sizeof(Parcel)) >= limits::kBatchBytes) return false;
  if (end == oldest) {
    bodies_.push_back(body);
    body_bytes_ += body.size();
    end = bodies_.size();
  }
  parcel.body = static_cast<std::uint32_t>(end - 1);
  parcels_.push_back(parcel);
  return true;
}

std::string Batch::encode() {
  Frame frame;
  frame.body.reserve(size() + ((bodies_.size() + 2) * sizeof(std::uint64_t)));
  Writer writer(frame);
  writer.put(
      std::string_view(reinterpret_cast<const char*>(parcels_.data()), parcels_.size() * sizeof(Parcel)));
  writer.put(bodies_);
  parcels_.clear();
  bodies_.clear();
  body_bytes_ = 0;
  return std::move(frame.body);
}

Batch Batch::decode(std::string bytes) {
  Frame frame;
  frame.body.swap(bytes);
  Reader reader(frame);
  Batch batch;
  std::string parcels;
  reader.get(parcels);
  reader.get(batch.bodies_);
  batch.parcels_.resize(parcels.size() / sizeof(Parcel));
  parcels.copy(reinterpret_cast<char*>(batch.parcels_.data()), batch.parcels_.size() * sizeof(Parcel));
  const auto is_sound = [&batch](const Parcel& parcel) {
    return parcel.body < batch.bodies_.size() && parcel.kind <= Parcel::Kind::kRoute &&
           (!parcel.is_in_stream() || parcel.ranks <= Parcel::kMostRanks);
  };
  if (!std::ranges::all_of(batch.parcels_, is_sound)) throw Error("a parcel is damaged");
  return batch;
}

void ParcelStream::stamp(Parcel& parcel, const memory::Blob& body) {
  parcel.confirmed = received_;
  owed_bytes_ = 0;
  if (!parcel.is_in_stream()) return;
  parcel.number = ++sent_;
  kept_.push_back({.parcel = parcel, .body = body});
}

bool ParcelStream::accept(const Parcel& parcel, const memory::Blob& body) {
  while (confirmed_ < kept_.size() && kept_[confirmed_].parcel.number <= parcel.confirmed)
    kept_[confirmed_++].body = {};
  if (2 * confirmed_ >= kept_.size())
    kept_.erase(kept_.begin(), kept_.begin() + static_cast<std::ptrdiff_t>(std::exchange(confirmed_, 0)));
  if (!parcel.is_in_stream()) return false;
  owed_bytes_ += sizeof(Kept) + body.size();  // even for a repeat, whose confirmation may have been lost
  if (parcel.number != received_ + 1) return false;
  ++received_;
  return true;
}

bool ParcelStream::owes_confirmation() const { return owed_bytes_ >= limits::kUnconfirmedBytes; }

}  // namespace shoal::wire
