#include "shoal/wire/tcp_link.h"

#include <sys/socket.h>

#include <map>

#include "link_suite.h"
#include "loopback.h"

namespace shoal::test {

// Each process stands for a host, with an object manager that is connected to all the others.
struct Tcp {
  Tcp(const Process& driver, const Process& worker)
      : at_driver(objects_of(driver)), at_worker(objects_of(worker)) {
    auto [near, far] = tcp_pair();
    down = std::make_shared<wire::TcpLink>(std::move(near), worker.id, at_driver);
    up = std::make_shared<wire::TcpLink>(std::move(far), worker.id, at_worker);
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
  std::shared_ptr<wire::TcpLink> down;
  std::shared_ptr<wire::TcpLink> up;
};

INSTANTIATE_TYPED_TEST_SUITE_P(OverTcp, LinkSuite, Tcp);

namespace {

using limits::kFetchBlock;
using TcpLinkTest = LinkSuite<Tcp>;

TEST_F(TcpLinkTest, BringsTheBlocksThatAreAskedForAndNoOthers) {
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

TEST_F(TcpLinkTest, ABlobThatIsSentTwiceIsFetchedOnce) {
  const memory::Blob sent = blob_of(*driver.allocator, large);
  const memory::Blob earlier = pass(down, up, sent);
  EXPECT_TRUE(text_of(earlier) == large);
  EXPECT_TRUE(pass(down, up, sent).is_here());
}

TEST_F(TcpLinkTest, ARelayedBlobDoesNotVisitTheDriver) {
  const memory::Blob at_driver = pass(up, down, blob_of(*worker.allocator, large));
  EXPECT_TRUE(text_of(pass(*second.down, *second.up, at_driver)) == large);
  EXPECT_FALSE(at_driver.is_here());
}

TEST_F(TcpLinkTest, AFetchFailsOnceItsObjectManagerHasStopped) {
  const memory::Blob blob = pass(down, up, blob_of(*driver.allocator, large));
  first.at_worker->stop();
  EXPECT_TRUE(has(error_of([&] { text_of(blob); }), "the cluster has stopped"));
}

TEST_F(TcpLinkTest, AHostThatHasClosedItsLinkButStillAnswersIsLost) {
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

TEST_F(TcpLinkTest, RefusesJunk) {
  const std::string junk(100, 'j');
  ASSERT_EQ(::send(first.up->fd(), junk.data(), junk.size(), 0), 100);
  EXPECT_TRUE(has(error_of([&] { deliver(up, down); }), "version"));
}

}  // namespace
}  // namespace shoal::test
