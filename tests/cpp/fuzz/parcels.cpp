// A packet of parcels, at a host in the middle of the tree and at its root.
#include "feed.h"
#include "shoal/base/error.h"
#include "shoal/rpc/results.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

using wire::Parcel;
using wire::TreeNode;

// Returns the neighbour's ends.
template <class Connect>
std::pair<sys::Fd, sys::PacketSocket> connect(std::uint32_t host, const Connect& add) {
  auto [lifeline, their_lifeline] = sys::socket_pair();
  auto [socket, their_socket] = sys::socket_pair();
  add(TreeNode::Neighbour{.host = host, .lifeline = std::move(lifeline), .socket = std::move(socket)});
  return {std::move(their_lifeline), sys::PacketSocket(std::move(their_socket))};
}

void receive_parcels(std::string_view input) {
  const std::string packet(input.substr(0, kMostBytes));
  TreeNode middle(1);
  auto parent = connect(0, [&](TreeNode::Neighbour ends) { middle.set_parent(std::move(ends)); });
  auto child = connect(2, [&](TreeNode::Neighbour ends) { middle.add_child(std::move(ends)); });
  parent.second.send({.bytes = packet, .fds = {}});
  child.second.send({.bytes = packet, .fds = {}});
  for (wire::Batch& batch : middle.read().arrivals) {
    for (const Parcel& parcel : batch.parcels()) invariant(parcel.host == 1, "a host keeps only its own");
  }
  wire::Batch batch = wire::Batch::decode(packet);
  rpc::Blobs values;
  for (const Parcel& parcel : batch.parcels()) {
    if (parcel.kind == Parcel::Kind::kResults) rpc::unpack_results(parcel, batch.body_of(parcel), values);
  }
}

std::string seed() {
  wire::Batch batch;
  batch.add({.host = 2, .kind = Parcel::Kind::kRoute}, memory::Blob(raw(0U, 1U, 2U)));
  batch.add({.number = 1, .call = 9, .host = 2, .ranks = 2, .kind = Parcel::Kind::kCall},
            memory::Blob("call"));
  batch.add({.number = 1, .host = 1}, memory::Blob("bytes"));
  batch.add({.number = 2, .call = 9, .host = 2, .ranks = 2, .kind = Parcel::Kind::kResults},
            memory::Blob(raw(1U, 'a', 0U)));
  return batch.encode();
}

}  // namespace

Target parcels() { return {"parcels", receive_parcels, {seed()}}; }

}  // namespace shoal::fuzz
