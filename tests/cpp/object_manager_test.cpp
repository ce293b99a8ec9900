#include "shoal/wire/object_manager.h"

#include <sys/stat.h>

#include <deque>
#include <thread>

#include "loopback.h"
#include "shoal/memory/fetch.h"
#include "support.h"

namespace shoal::test {
namespace {

using limits::kFetchBlock;
using limits::kMiB;
using memory::Blob;
using memory::Fetch;

// References are handed over directly here, and each test holds the originals.
class NoLink final : public wire::FramedLink {
 public:
  NoLink() : FramedLink(0) {}

 private:
  std::size_t write(std::string_view bytes, wire::Urgency /*urgency*/) override { return bytes.size(); }
  bool read_into(std::string& /*buffer*/) override { return false; }
  wire::BlobRef describe(const Blob& /*blob*/) override { return {}; }
  Blob borrow(const wire::BlobRef& /*ref*/) override { return {}; }
};

template <class Condition>
bool eventually(const Condition& holds) {
  const Time deadline = Clock::now() + std::chrono::seconds(30);
  while (!holds() && Clock::now() < deadline) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return holds();
}

std::pair<sys::Socket, sys::Socket> protected_pair() {
  auto [near, far] = tcp_pair();
  const std::string secret(32, 'k');
  return {sys::Socket(std::move(near), {.secret = secret, .is_caller = true}),
          sys::Socket(std::move(far), {.secret = secret})};
}

std::size_t open_sockets() {
  std::size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    if (entry.is_socket(gone)) ++count;
  }
  return count;
}

// Each host has an arena of its own, so bytes can only have come over a connection.
struct ObjectManagerTest : testing::Test {
  struct Host {
    std::shared_ptr<memory::Allocator> allocator;
    std::shared_ptr<wire::ObjectManager> objects;
    int upward = -1;  // its end of the connection to its parent
    std::atomic<bool> is_reachable = true;
    std::atomic<std::size_t> dialled = 0;
  };

  void TearDown() override {
    for (const Host& host : hosts) host.objects->stop();
  }

  void add_host(std::size_t most_on_demand = limits::kBulkPeers,
                std::uint64_t memory_limit = limits::kRegionBytes) {
    const auto own = static_cast<std::uint32_t>(hosts.size());
    Host& host = hosts.emplace_back();
    host.allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0, memory_limit);
    host.objects = std::make_shared<wire::ObjectManager>(
        own, host.allocator, [this, own](std::uint32_t other) { dial(own, other); }, most_on_demand);
  }

  void dial(std::uint32_t from, std::uint32_t to) {
    ++hosts[to].dialled;
    if (!hosts[to].is_reachable) {
      hosts[from].objects->give_up_on(to, "no answer");
      return;
    }
    auto [near, far] = protected_pair();
    hosts[to].objects->add_peer(from, std::move(far));
    hosts[from].objects->add_peer(to, std::move(near));
  }

  void attach(std::uint32_t child, std::uint32_t parent) {
    auto [near, far] = protected_pair();
    hosts[child].upward = near.fd.get();
    hosts[parent].objects->add_neighbour(child, std::move(far));
    hosts[child].objects->add_neighbour(parent, std::move(near));
    hosts[child].objects->set_parent(parent);
  }

  // Its parent is a socket that never answers.
  sys::Fd attach_to_nothing(std::uint32_t child) {
    auto [near, far] = tcp_pair();
    hosts[child].objects->add_neighbour(0, std::move(near));
    return std::move(far);
  }

  // The children of host n are fanout * n + 1 and the following.
  void make_tree(std::uint32_t count, std::uint32_t fanout) {
    while (hosts.size() < count) add_host();
    for (std::uint32_t host = 1; host < count; ++host) attach(host, (host - 1) / fanout);
  }

  void kill(std::uint32_t host) {
    hosts[host].is_reachable = false;
    hosts[host].objects->stop();
  }

  Blob make(std::uint32_t host, const std::string& data) { return blob_of(*hosts[host].allocator, data); }

  Blob pass(std::uint32_t from, std::uint32_t to, const Blob& blob) {
    return hosts[to].objects->mirror(std::make_shared<NoLink>(), hosts[from].objects->offer(blob));
  }

  std::vector<Blob> pass_to_each(const Blob& blob, std::uint32_t first) {
    std::vector<Blob> passed;
    for (auto host = first; host < hosts.size(); ++host) passed.push_back(pass(0, host, blob));
    return passed;
  }

  static std::vector<Fetch> fetch_each(const std::vector<Blob>& blobs) {
    return {blobs.begin(), blobs.end()};
  }

  static void expect_each(const std::vector<Blob>& blobs, const std::vector<Fetch>& fetches,
                          const std::string& text) {
    for (const Fetch& fetch : fetches) ASSERT_TRUE(fetch.wait(patience()));
    for (const Blob& blob : blobs) EXPECT_TRUE(text_of(blob.view().bytes) == text);
  }

  std::size_t mib_from_parent(std::uint32_t host) {
    struct : tcp_info {  // glibc's ends before these
      std::uint64_t pacing_rate, max_pacing_rate, bytes_acked, bytes_received;
    } info{};
    socklen_t size = sizeof info;
    sys::check(::getsockopt(hosts[host].upward, IPPROTO_TCP, TCP_INFO, &info, &size), "count bytes");
    return info.bytes_received / kMiB;
  }

  std::size_t bytes_of_arena(std::uint32_t host) {
    struct stat status{};
    sys::check(::fstat(hosts[host].allocator->file()->fd().get(), &status), "look at an arena");
    return static_cast<std::size_t>(status.st_blocks) * 512;
  }

  std::size_t dials() {
    std::size_t count = 0;
    for (const Host& host : hosts) count += host.dialled;
    return count;
  }

  std::deque<Host> hosts;
  std::string text = Random(0).bytes((3 * kMiB) + 1);
};

TEST_F(ObjectManagerTest, TheDriversBlobCrossesEachConnectionOfTheTreeOnce) {
  make_tree(15, 2);
  const Blob original = make(0, text);
  const std::vector<Blob> blobs = pass_to_each(original, 1);
  expect_each(blobs, fetch_each(blobs), text);
  for (std::uint32_t host = 1; host < hosts.size(); ++host) EXPECT_EQ(mib_from_parent(host), 3U) << host;
  EXPECT_EQ(dials(), 0U);
}

TEST_F(ObjectManagerTest, AHostThatDoesNotReadABlobKeepsItForItsChildrenAndThenFreesIt) {
  make_tree(13, 3);
  const Blob original = make(0, text);
  const Blob first = pass(0, 3, original);
  for (const Blob& blob : pass_to_each(original, 4)) EXPECT_TRUE(text_of(blob) == text);
  EXPECT_EQ(mib_from_parent(1), 3U);
  EXPECT_TRUE(first.is_here());
  EXPECT_TRUE(eventually([&] {
    hosts[1].allocator->trim();
    return bytes_of_arena(1) == 0;
  }));
}

TEST_F(ObjectManagerTest, WhatOneHostWantsDoesNotPileUpOnItsWay) {
  make_tree(4, 1);
  text = Random(1).bytes(4 * limits::kForwardingBytes);
  const Blob original = make(0, text);
  EXPECT_TRUE(text_of(pass(0, 3, original)) == text);
  for (const std::uint32_t host : {1U, 2U}) {
    EXPECT_EQ(mib_from_parent(host), text.size() / kMiB);
    EXPECT_LE(bytes_of_arena(host), limits::kForwardingBytes + kMiB);
    EXPECT_TRUE(eventually([&] { return hosts[host].allocator->usage().leased == 0; }));
  }
}

TEST_F(ObjectManagerTest, AResultThatAllReadGoesDownTheTreeButNotThroughTheDriver) {
  make_tree(40, 3);
  text.resize(kMiB);
  const Blob original = make(39, text);
  const Blob at_driver = pass(39, 0, original);
  std::vector<Blob> blobs;
  for (std::uint32_t host = 1; host < 39; ++host) blobs.push_back(pass(0, host, at_driver));
  expect_each(blobs, fetch_each(blobs), text);
  EXPECT_LE(dials(), limits::kDirectReaders);
  EXPECT_EQ(mib_from_parent(38), 1U);
  EXPECT_EQ(bytes_of_arena(0), 0U);
}

TEST_F(ObjectManagerTest, RowsOfAResultThatAllReadComeStraightFromItsHost) {
  make_tree(4, 2);
  const Blob original = make(2, text);
  const Blob at_driver = pass(2, 0, original);
  for (std::size_t count = 0; count < limits::kDirectReaders; ++count) hosts[0].objects->offer(at_driver);
  const Blob blob = pass(0, 3, at_driver);
  ASSERT_TRUE(Fetch(blob, {{.offset = kMiB, .size = kMiB}}).wait(patience()));
  EXPECT_EQ(bytes_of_arena(1), 0U);
}

TEST_F(ObjectManagerTest, AFetchOutlivesTheParentAndOnlyOrphansGoToTheDriver) {
  make_tree(15, 2);
  const sys::Fd silent = attach_to_nothing(1);
  const Blob original = make(0, text);
  const std::vector<Blob> blobs = pass_to_each(original, 2);
  const std::vector<Fetch> fetches = fetch_each(blobs);
  ASSERT_TRUE(sys::wait_for(silent.get(), POLLIN, patience()));
  kill(1);
  expect_each(blobs, fetches, text);
  EXPECT_EQ(dials(), 2U);
}

TEST_F(ObjectManagerTest, AFetchGoesOnThroughANewParent) {
  make_tree(4, 2);
  hosts[0].is_reachable = false;
  const sys::Fd silent = attach_to_nothing(1);
  const Blob original = make(0, text);
  const std::vector<Blob> blobs = pass_to_each(original, 3);
  const std::vector<Fetch> fetches = fetch_each(blobs);
  ASSERT_TRUE(sys::wait_for(silent.get(), POLLIN, patience()));
  attach(3, 2);
  expect_each(blobs, fetches, text);
  EXPECT_EQ(mib_from_parent(2), 3U);
}

TEST_F(ObjectManagerTest, FetchesOutliveChangesOfTheTreeAtAnyMoment) {
  make_tree(10, 2);
  for_seeds(10, [this](Random& random) {
    const Blob original = make(0, text);
    const std::vector<Blob> blobs = pass_to_each(original, static_cast<std::uint32_t>(random.between(1, 9)));
    const std::vector<Fetch> fetches = fetch_each(blobs);
    for (int change = 0; change < 5; ++change) {
      std::this_thread::sleep_for(std::chrono::microseconds(random.between(0, 2000)));
      const auto child = static_cast<std::uint32_t>(random.between(1, 9));
      const auto other = static_cast<std::uint32_t>(random.between(0, child - 1));
      if (random.one_in(2)) {
        hosts[other].objects->drop_neighbour(child);
      } else {
        attach(child, other);
      }
    }
    expect_each(blobs, fetches, text);
  });
}

TEST_F(ObjectManagerTest, AFrozenSourceHoldsUpNoOtherThatAParentPassesOn) {
  make_tree(3, 1);
  add_host();
  kill(3);  // which is dialled once its stand-in has closed
  auto [near, frozen] = tcp_pair();
  hosts[1].objects->add_peer(3, std::move(near));
  const Blob stuck =
      hosts[2].objects->mirror(std::make_shared<NoLink>(),
                               {.extent = {.size = 2 * limits::kForwardingBytes}, .host = 3, .is_shared = 1});
  const Fetch waiting(stuck);
  ASSERT_TRUE(sys::wait_for(frozen.get(), POLLIN, patience()));
  const Blob original = make(0, text);
  const std::vector<Blob> blobs{pass(0, 2, original)};
  expect_each(blobs, fetch_each(blobs), text);
  EXPECT_EQ(dials(), 0U);
}

TEST_F(ObjectManagerTest, AConnectionThatAFrozenHostDoesNotCloseMakesWay) {
  add_host(1);
  add_host();
  auto [near, frozen] = tcp_pair();
  hosts[0].objects->add_peer(2, std::move(near));
  const Blob original = make(1, text);
  const std::vector<Blob> blobs{pass(1, 0, original)};
  expect_each(blobs, fetch_each(blobs), text);
}

TEST_F(ObjectManagerTest, AParentWithNoMemoryDoesNotFailItsChild) {
  add_host();
  add_host(limits::kBulkPeers, kFetchBlock);
  make_tree(3, 1);
  const Blob original = make(0, text);
  EXPECT_TRUE(text_of(pass(0, 2, original)) == text);
  EXPECT_EQ(hosts[0].dialled, 1U);
}

TEST_F(ObjectManagerTest, ABlobThatIsGoneFailsOnlyItsOwnFetch) {
  make_tree(3, 1);
  const Blob original = make(0, text);
  const Blob gone = pass(0, 2, make(0, text));
  const std::vector<Blob> blobs{pass(0, 2, original)};
  const Fetch failing(gone);
  expect_each(blobs, fetch_each(blobs), text);
  EXPECT_TRUE(has(error_of<HostLost>([&] { failing.wait(patience()); }), "it is leaving the run"));
}

TEST_F(ObjectManagerTest, ReadsFromMoreHostsThanItMayConnectTo) {
  constexpr std::size_t kMost = 4;
  add_host(kMost);
  text.resize(3 * kFetchBlock);
  std::vector<Blob> originals;
  std::vector<Blob> blobs;
  while (hosts.size() <= 40) {
    add_host();
    const auto host = static_cast<std::uint32_t>(hosts.size() - 1);
    blobs.push_back(pass(host, 0, originals.emplace_back(make(host, text))));
  }
  const std::size_t before = open_sockets();
  expect_each(blobs, fetch_each(blobs), text);
  EXPECT_EQ(dials(), 40U);
  EXPECT_TRUE(eventually([&] { return open_sockets() <= before + (2 * kMost); }));
}

TEST_F(ObjectManagerTest, DialsNoMoreHostsAtOnceThanItMayConnectTo) {
  std::atomic<std::uint32_t> last_wanted = 0;
  const auto allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0);
  const auto objects = hosts.emplace_back().objects = std::make_shared<wire::ObjectManager>(
      0, allocator, [&last_wanted](std::uint32_t host) { last_wanted = host; }, 2);
  std::vector<Blob> blobs;
  for (std::uint32_t host = 1; host <= 5; ++host)
    blobs.push_back(objects->mirror(std::make_shared<NoLink>(), {.extent = {.size = kMiB}, .host = host}));
  const std::vector<Fetch> fetches = fetch_each(blobs);
  objects->give_up_on(1, "no answer");
  EXPECT_THROW(fetches[0].wait(patience()), HostLost);
  EXPECT_TRUE(eventually([&] { return last_wanted >= 3; }));
  objects->stop();
  EXPECT_EQ(last_wanted, 3U);
}

TEST_F(ObjectManagerTest, ClosingAConnectionCutsOffNoQuestionOfEitherEnd) {
  constexpr std::uint32_t kHosts = 6;
  while (hosts.size() < kHosts) add_host(1);
  text.resize(2 * kFetchBlock);
  for_seeds(20, [this](Random& random) {
    std::vector<Blob> originals;
    std::vector<Blob> blobs;
    std::vector<Fetch> fetches;
    for (int count = 0; count < 20; ++count) {
      const auto from = static_cast<std::uint32_t>(random.between(0, kHosts - 1));
      const auto to = static_cast<std::uint32_t>((from + random.between(1, kHosts - 1)) % kHosts);
      fetches.emplace_back(blobs.emplace_back(pass(from, to, originals.emplace_back(make(from, text)))));
    }
    expect_each(blobs, fetches, text);
  });
}

TEST_F(ObjectManagerTest, ADamagedConnectionFailsItsFetchesAndIsNotRetried) {
  while (hosts.size() < 3) add_host();
  auto [near, far] = protected_pair();
  hosts[1].objects->add_neighbour(0, std::move(near));
  const Blob original = make(0, text);
  const Blob blob = pass(0, 1, original);
  const Fetch fetch(blob);
  // Tasks are taken in order, so the first has been asked once this one has failed.
  hosts[2].is_reachable = false;
  EXPECT_THROW(Fetch(pass(2, 1, make(2, text))).wait(patience()), HostLost);

  const std::string junk(100, 'j');
  ASSERT_EQ(::send(far.fd.get(), junk.data(), junk.size(), 0), 100);
  EXPECT_THROW(fetch.wait(patience()), HostLost);
  EXPECT_THROW(text_of(blob), HostLost);  // a reader that came too late for the fetch
  EXPECT_EQ(hosts[0].dialled, 0U);
}

TEST_F(ObjectManagerTest, AFailedConnectionDoesNotFailLaterFetches) {
  make_tree(3, 2);
  hosts[1].objects->name_host(2, "n2");
  const Blob original = make(2, text);
  const Blob blob = pass(2, 1, original);
  hosts[2].is_reachable = false;
  EXPECT_EQ(error_of<HostLost>([&] { text_of(blob); }), "a value on host n2 could not be read: no answer");
  hosts[2].is_reachable = true;
  EXPECT_TRUE(text_of(blob) == text);
}

}  // namespace
}  // namespace shoal::test
