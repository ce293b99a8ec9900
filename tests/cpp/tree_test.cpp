// The tree of hosts: where hosts are placed, and what its nodes carry while some of them die.
#include <algorithm>
#include <map>

#include "shoal/rpc/host_tree.h"
#include "shoal/rpc/results.h"
#include "shoal/wire/tree_node.h"
#include "support.h"

namespace shoal::test {
namespace {

using rpc::HostId;
using wire::Parcel;
using wire::TreeNode;
using Hosts = std::vector<HostId>;

TEST(HostTree, FillsEachLevelBeforeTheNext) {
  rpc::HostTree tree;
  for (HostId host = 1; host <= 1280; ++host) tree.place(host, 16);
  EXPECT_EQ(tree.path_to(16), (Hosts{0, 16}));
  EXPECT_EQ(tree.path_to(17), (Hosts{0, 1, 17}));
  EXPECT_EQ(tree.path_to(1280), (Hosts{0, 4, 79, 1280}));
}

TEST(HostTree, TheRootMayHaveFewerChildrenThanTheOthers) {
  rpc::HostTree tree;
  for (HostId host = 1; host <= 21; ++host) tree.place(host, 16, 4);
  EXPECT_EQ(tree.path_to(20), (Hosts{0, 1, 20}));
  EXPECT_EQ(tree.path_to(21), (Hosts{0, 2, 21}));
}

TEST(HostTree, AnOrphanKeepsItsSubtreeAndTakesTheRoomThatIsLeft) {
  rpc::HostTree tree;
  for (HostId host = 1; host <= 8; ++host) tree.place(host, 2);
  EXPECT_EQ(tree.remove(1), (Hosts{3, 4}));
  EXPECT_EQ(tree.path_to(7), Hosts{});
  EXPECT_EQ(tree.place(3, 2), 0U);
  EXPECT_EQ(tree.path_to(7), (Hosts{0, 3, 7}));
}

TEST(HostTree, AHostThatMovesGoesNeitherBelowItsOldParentNorBelowItself) {
  rpc::HostTree tree;
  for (HostId host = 1; host <= 4; ++host) tree.place(host, 1);
  EXPECT_EQ(tree.place(2, 1), 0U);
  EXPECT_EQ(tree.place(4, 0), 0U);
  EXPECT_EQ(tree.subtree_of(0), (Hosts{0, 1, 2, 4, 3}));
}

TEST(HostTree, AHostThatAChildHasLeftGetsNoOtherUntilItIsTrusted) {
  rpc::HostTree tree;
  for (HostId host = 1; host <= 3; ++host) tree.place(host, 2);
  EXPECT_EQ(tree.place(3, 2), 2U);
  EXPECT_EQ(tree.place(4, 2), 2U);
  tree.trust(1);
  EXPECT_EQ(tree.place(5, 2), 1U);
}

// Real nodes in one thread, so that a seed decides who has read what when a host dies.
struct Nodes {
  struct Arrival {
    Parcel parcel;
    std::string body;
  };

  Nodes(HostId count, std::size_t children) : fanout(children) {
    nodes.try_emplace(0, 0);
    for (HostId host = 1; host <= count; ++host) {
      nodes.try_emplace(host, host);
      root().open_stream(host);
      attach(host);
    }
    settle();
  }

  TreeNode& root() { return nodes.at(0); }

  HostId any_host(Random& random) const {
    return std::next(nodes.begin(), static_cast<long>(random.between(1, nodes.size() - 1)))->first;
  }

  void attach(HostId host) {
    const HostId parent = tree.place(host, fanout);
    auto [lifeline_above, lifeline_below] = sys::socket_pair();
    auto [above, below] = sys::socket_pair();
    nodes.at(parent).add_child(
        {.host = host, .lifeline = std::move(lifeline_above), .socket = std::move(above)});
    nodes.at(host).set_parent(
        {.host = parent, .lifeline = std::move(lifeline_below), .socket = std::move(below)});
    for (const HostId moved : tree.subtree_of(host)) root().set_route(tree.path_to(moved));
  }

  Hosts kill(HostId host) {
    nodes.erase(host);
    root().close_stream(host);
    return tree.remove(host);
  }

  // The number of packets that had something for it.
  std::size_t step(HostId host) {
    nodes.at(host).flush();
    TreeNode::News news = nodes.at(host).read();
    for (wire::Batch& batch : news.arrivals) {
      for (const Parcel& parcel : batch.parcels())
        (host == 0 ? at_root : at_host)[parcel.host].push_back(
            {parcel, std::string(batch.body_of(parcel).heap_bytes())});
    }
    return news.arrivals.size();
  }

  // Returns how many packets the root got.
  std::size_t settle() {
    std::size_t packets = 0;
    for (bool is_busy = true; std::exchange(is_busy, false);) {
      for (const auto& [host, node] : nodes) packets += step(host) * (host == 0 ? 1 : 0);
      for (const auto& [host, node] : nodes)
        is_busy = is_busy || sys::wait_for(node.fd(), POLLIN, Time::min());
    }
    return packets;
  }

  std::size_t fanout;
  rpc::HostTree tree;
  std::map<HostId, TreeNode> nodes;
  std::map<HostId, std::vector<Arrival>> at_root;
  std::map<HostId, std::vector<Arrival>> at_host;
};

std::string any_body(Random& random) {
  return random.bytes(random.one_in(30) ? 100'000 : random.between(1, 9));
}

TEST(Tree, SurvivorsGetEachParcelOnceAndInOrderWhoeverDies) {
  for_seeds(30, [](Random& random) {
    Nodes net(static_cast<HostId>(random.between(4, 14)), random.between(1, 3));
    std::map<HostId, std::vector<std::string>> down;
    std::map<HostId, std::vector<std::string>> up;
    Hosts orphans;
    for (int turn = 0; turn < 600 && net.nodes.size() > 2; ++turn) {
      const HostId host = net.any_host(random);
      const std::string body = any_body(random);
      if (random.one_in(100)) {
        std::erase(orphans, host);
        for (const HostId orphan : net.kill(host)) orphans.push_back(orphan);
      } else if (!orphans.empty() && random.one_in(10)) {
        net.attach(orphans.front());
        orphans.erase(orphans.begin());
      } else if (random.one_in(2)) {
        net.step(random.one_in(4) ? 0 : host);
      } else if (random.one_in(2)) {
        net.root().send({.host = host}, memory::Blob(down[host].emplace_back(body)));
      } else {
        net.nodes.at(host).send({.host = host}, memory::Blob(up[host].emplace_back(body)));
      }
    }
    for (const HostId orphan : orphans) net.attach(orphan);
    net.settle();
    for (const auto& [host, node] : net.nodes) {
      ASSERT_TRUE(transformed(net.at_host[host], &Nodes::Arrival::body) == down[host]) << "to host " << host;
      ASSERT_TRUE(transformed(net.at_root[host], &Nodes::Arrival::body) == up[host]) << "from host " << host;
    }
  });
}

TEST(Tree, TheRepliesOfASubtreeReachTheRootInOnePacket) {
  constexpr HostId kHosts = 14;
  Nodes net(kHosts, 2);
  for (HostId host = 1; host <= kHosts; ++host)
    net.root().send({.call = 7, .host = host, .ranks = 8, .kind = Parcel::Kind::kCall}, memory::Blob("step"));
  net.settle();
  const Time began = Clock::now();
  std::size_t packets = 0;
  for (HostId host = 1; host <= kHosts; ++host) {
    net.nodes.at(host).send({.call = 7, .host = host, .ranks = 8, .kind = Parcel::Kind::kSameResults});
    packets += net.settle();
  }
  EXPECT_EQ(net.at_root.size(), kHosts);
  if (Clock::now() - began < limits::kSubtreeGathering) {
    EXPECT_EQ(packets, 2U);
  }
}

TEST(Tree, AReplyDoesNotWaitLongForOneThatNeverComes) {
  Nodes net(2, 1);
  for (const HostId host : {1U, 2U})
    net.root().send({.call = 7, .host = host, .ranks = 1, .kind = Parcel::Kind::kCall});
  net.settle();
  net.nodes.at(2).send({.call = 7, .host = 2, .ranks = 1, .kind = Parcel::Kind::kSameResults});
  for (const Time deadline = patience(); net.at_root.empty() && Clock::now() < deadline;) net.settle();
  EXPECT_EQ(net.at_root[2].size(), 1U);
}

TEST(Tree, ABodyForManyHostsIsInAPacketOnce) {
  wire::Batch batch;
  const std::string body(2 * limits::kBatchBytes, 'x');
  for (HostId host = 1; host <= 100; ++host) ASSERT_TRUE(batch.add({.host = host}, memory::Blob(body)));
  EXPECT_FALSE(batch.add({}, memory::Blob("another")));
  const std::string packet = batch.encode();
  EXPECT_LT(packet.size(), (100 * sizeof(Parcel)) + (2 * body.size()));
  batch = wire::Batch::decode(packet);
  EXPECT_TRUE(batch.body_of(batch.parcels().at(99)).heap_bytes() == body);
}

TEST(Tree, AStreamKeepsLittleThoughNothingGoesTheOtherWay) {
  wire::ParcelStream sender;
  wire::ParcelStream receiver;
  const memory::Blob body(std::string(1000, 'x'));
  for (int count = 0; count < 1000; ++count) {
    Parcel parcel;
    sender.stamp(parcel, body);
    ASSERT_TRUE(receiver.accept(parcel, body));
    ASSERT_LE(sender.unconfirmed().size() * body.size(), limits::kUnconfirmedBytes);
    if (!receiver.owes_confirmation()) continue;
    Parcel confirmation{.kind = Parcel::Kind::kConfirm};
    receiver.stamp(confirmation, {});
    ASSERT_FALSE(sender.accept(confirmation, {}));
  }
}

TEST(Tree, EveryResultArrivesWithItsOwnRank) {
  for_seeds(30, [](Random& random) {
    Nodes net(1, 1);
    using Results = std::map<std::tuple<rpc::CallId, rpc::WorkerId, std::uint32_t>, std::string>;
    Results sent;
    rpc::ResultPacker packer;
    for (rpc::CallId call = 3; call > 0; --call) {
      const bool are_alike = random.one_in(2);
      for (std::uint32_t rank = 80, worker = 200; rank-- > 0; worker -= random.one_in(50) ? 5U : 1U) {
        if (random.one_in(50)) continue;
        const std::string value = are_alike ? "same" : random.bytes(random.between(0, 2));
        packer.add(worker, {.call = call, .call_rank = rank, .value = memory::Blob(value)});
        sent[{call, worker, rank}] = value;
      }
    }
    packer.send(net.nodes.at(1), 1);
    net.settle();
    Results got;
    for (const auto& [parcel, body] : net.at_root[1]) {
      rpc::Blobs values(parcel.ranks, memory::Blob(body));
      if (parcel.kind == Parcel::Kind::kResults) rpc::unpack_results(parcel, memory::Blob(body), values);
      for (std::uint32_t index = 0; index < parcel.ranks; ++index)
        got[{parcel.call, parcel.worker + index, parcel.call_rank + index}] = values[index].heap_bytes();
    }
    ASSERT_TRUE(got == sent);
    ASSERT_LT(net.at_root[1].size(), sent.size() / 4);
  });
}

}  // namespace
}  // namespace shoal::test
