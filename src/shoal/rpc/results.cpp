#include "shoal/rpc/results.h"

#include <algorithm>
#include <span>

#include "shoal/wire/codec.h"

namespace shoal::rpc {

void ResultPacker::send(wire::TreeNode& node, HostId host) {
  std::ranges::sort(results_, {}, [](const Result& one) { return std::pair(one.call, one.call_rank); });
  const auto ends_row = [](const Result& one, const Result& next) {
    return next.call != one.call || next.call_rank != one.call_rank + 1 || next.worker != one.worker + 1;
  };
  for (std::span left(results_); !left.empty();) {
    std::span row = left.first(std::min(left.size(), wire::Parcel::kMostRanks));
    if (const auto last = std::ranges::adjacent_find(row, ends_row); last != row.end())
      row = {row.begin(), last + 1};
    left = left.subspan(row.size());
    const Result& first = row.front();
    const bool are_same = std::ranges::all_of(
        row, [&first](const Result& one) { return one.value.heap_bytes() == first.value.heap_bytes(); });
    Blob body = first.value;
    if (!are_same) {
      wire::Frame each;
      for (const Result& one : row) wire::Writer(each).put(one.value.heap_bytes());
      body = Blob(std::move(each.body));
    }
    node.send({.call = first.call,
               .host = host,
               .worker = first.worker,
               .call_rank = first.call_rank,
               .ranks = static_cast<std::uint16_t>(row.size()),
               .kind = are_same ? wire::Parcel::Kind::kSameResults : wire::Parcel::Kind::kResults},
              body);
  }
  results_.clear();
}

void unpack_results(const wire::Parcel& parcel, const Blob& body, Blobs& values) {
  std::string_view left = body.heap_bytes();
  values.resize(parcel.ranks);
  for (Blob& value : values) {
    std::uint32_t size = 0;
    if (left.copy(reinterpret_cast<char*>(&size), sizeof size) < sizeof size ||
        left.size() - sizeof size < size)
      throw Error("a parcel lacks some of its results");
    value = body.part(left.substr(sizeof size, size));
    left.remove_prefix(sizeof size + size);
  }
}

}  // namespace shoal::rpc
