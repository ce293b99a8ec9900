#include "shoal/wire/tree_link.h"

#include <map>

#include "link_suite.h"
#include "loopback.h"

namespace shoal::test {

// One end of a link with its node, driven as the driver and a relay drive theirs.
class TreeEnd final : public wire::Link {
 public:
  TreeEnd(std::uint32_t own, std::uint32_t host, std::shared_ptr<wire::ObjectManager> objects)
      : node(own), link_(std::make_shared<wire::TreeLink>(node, host, std::move(objects))) {}

  void send(const wire::Frame& frame, wire::Urgency urgency) override { link_->send(frame, urgency); }
  bool receive(wire::Frame& frame) override {
    for (wire::Batch& batch : node.read().arrivals) {
      for (const wire::Parcel& parcel : batch.parcels()) arrived_.push_back(batch.body_of(parcel));
    }
    for (; !link_->receive(frame); arrived_.pop_front()) {
      if (arrived_.empty()) return false;
      link_->give(arrived_.front());
    }
    return true;
  }
  [[nodiscard]] bool has_unsent() const override { return link_->has_unsent(); }
  void close() override { link_->close(); }

  wire::TreeNode node;

 private:
  std::shared_ptr<wire::TreeLink> link_;
  std::deque<memory::Blob> arrived_;
};

// Each process stands for a host, with an object manager that is connected to all the others.
struct Tcp {
  static constexpr bool kKeepsItsBacklog = false;

  Tcp(const Process& driver, const Process& worker)
      : at_driver(objects_of(driver)), at_worker(objects_of(worker)) {
    auto [near, far] = tcp_pair();
    auto [near_lifeline, far_lifeline] = tcp_pair();
    down = std::make_shared<TreeEnd>(driver.id, worker.id, at_driver);
    up = std::make_shared<TreeEnd>(worker.id, worker.id, at_worker);
    down->node.add_child(
        {.host = worker.id, .lifeline = std::move(near_lifeline), .socket = std::move(near)});
    up->node.set_parent({.lifeline = std::move(far_lifeline), .socket = std::move(far)});
    down->node.open_stream(worker.id);
    down->node.set_route({driver.id, worker.id});
  }
  Tcp(const Tcp&) = delete;
  Tcp& operator=(const Tcp&) = delete;
  ~Tcp() {
    for (const auto& [host, objects] : std::exchange(managers(), {})) objects->stop();
  }

  static std::map<std::uint32_t, std::shared_ptr<wire::ObjectManager>>& managers() {
    static std::map<std::uint32_t, std::shared_ptr<wire::ObjectManager>> all;
    return all;
  }

  static std::shared_ptr<wire::ObjectManager> objects_of(const Process& process) {
    if (managers().contains(process.id)) return managers()[process.id];
    auto made =
        std::make_shared<wire::ObjectManager>(process.id, process.allocator, [](std::uint32_t /*host*/) {});
    for (const auto& [host, other] : managers()) {
      auto [near, far] = tcp_pair();
      made->add_peer(host, std::move(near));
      other->add_peer(process.id, std::move(far));
    }
    return managers()[process.id] = made;
  }

  std::shared_ptr<wire::ObjectManager> at_driver;
  std::shared_ptr<wire::ObjectManager> at_worker;
  std::shared_ptr<TreeEnd> down;
  std::shared_ptr<TreeEnd> up;
};

INSTANTIATE_TYPED_TEST_SUITE_P(OverTcp, LinkSuite, Tcp);

namespace {

using limits::kFetchBlock;
using TreeLinkTest = LinkSuite<Tcp>;

TEST_F(TreeLinkTest, BringsTheBlocksThatAreAskedForAndNoOthers) {
  for_seeds(10, [this](Random& random) {
    const std::string text = random.bytes(random.between(8 * kFetchBlock, 40 * kFetchBlock));
    const memory::Blob blob = pass(down, up, blob_of(*driver.allocator, text));
    for (int round = 0; round < 3; ++round) {
      const memory::Extent part{.offset = random.between(0, text.size() - 1),
                                .size = random.between(1, kFetchBlock)};
      ASSERT_TRUE(memory::Fetch(blob, {part}).wait(patience()));
      ASSERT_TRUE(text_of(blob.view().bytes).substr(part.offset, part.size) ==
                  text.substr(part.offset, part.size));
    }
    EXPECT_FALSE(blob.is_here());
    EXPECT_TRUE(text_of(blob) == text);
    EXPECT_TRUE(blob.is_here());
  });
}

TEST_F(TreeLinkTest, ABlobThatIsSentTwiceIsFetchedOnce) {
  const memory::Blob sent = blob_of(*driver.allocator, large);
  const memory::Blob earlier = pass(down, up, sent);
  EXPECT_TRUE(text_of(earlier) == large);
  EXPECT_TRUE(pass(down, up, sent).is_here());
}

TEST_F(TreeLinkTest, ARelayedBlobDoesNotVisitTheDriver) {
  const memory::Blob at_driver = pass(up, down, blob_of(*worker.allocator, large));
  EXPECT_TRUE(text_of(pass(*second.down, *second.up, at_driver)) == large);
  EXPECT_FALSE(at_driver.is_here());
}

TEST_F(TreeLinkTest, AFetchFailsOnceItsObjectManagerHasStopped) {
  const memory::Blob blob = pass(down, up, blob_of(*driver.allocator, large));
  first.at_worker->stop();
  EXPECT_TRUE(has(error_of([&] { text_of(blob); }), "the cluster has stopped"));
}

TEST_F(TreeLinkTest, AHostThatHasClosedItsLinkButStillAnswersIsLost) {
  first.at_driver->name_host(worker.id, "n1");
  const memory::Blob blob = pass(up, down, blob_of(*worker.allocator, large));
  up.close();
  try {
    memory::Fetch(blob).wait(patience());
    ADD_FAILURE() << "it was read";
  } catch (const HostLost& error) {
    EXPECT_STREQ(error.what(), "a value on host n1 could not be read: it is leaving the run");
  }
}

TEST_F(TreeLinkTest, RefusesJunk) {
  first.up->node.send({.host = worker.id}, memory::Blob(std::string(100, 'j')));
  EXPECT_TRUE(has(error_of([&] { deliver(up, down); }), "version"));
}

}  // namespace
}  // namespace shoal::test
