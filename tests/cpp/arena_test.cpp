// Who holds which part of the arena, and how much memory is left for it.
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <thread>

#include "shoal/memory/free_list.h"
#include "shoal/memory/peer_region.h"
#include "shoal/sys/resources.h"
#include "support.h"

namespace shoal::test {
namespace {

using memory::Allocator;
using memory::ArenaFile;
using memory::Blob;
using memory::Extent;
using memory::FreeList;

TEST(FreeList, UsesTheSmallestExtentThatFits) {
  FreeList list;
  list.add({.offset = 0, .size = 50});
  list.add({.offset = 100, .size = 10});
  list.add({.offset = 200, .size = 20});
  EXPECT_EQ(list.take(15).value().offset, 200U);
  EXPECT_EQ(list.take(5).value().offset, 215U);
  EXPECT_FALSE(list.take(51));
  EXPECT_EQ(list.bytes(), 60U);
}

TEST(FreeList, AgreesWithAMapOfEveryByte) {
  for_seeds(100, [](Random& random) {
    std::string map(200, '.');
    std::vector<Extent> taken;
    FreeList list;
    list.add({.size = map.size()});
    for (int step = 0; step < 200; ++step) {
      if (!taken.empty() && random.one_in(2)) {
        std::swap(taken[random.between(0, taken.size() - 1)], taken.back());
        list.add(taken.back());
        map.replace(taken.back().offset, taken.back().size, taken.back().size, '.');
        taken.pop_back();
      } else if (const std::string gap(random.between(1, 40), '.');
                 const auto extent = list.take(gap.size())) {
        ASSERT_EQ(map.substr(extent->offset, extent->size), gap);
        map.replace(extent->offset, gap.size(), gap.size(), 'x');
        taken.push_back(*extent);
      } else {
        ASSERT_FALSE(has(map, gap));
      }
      ASSERT_EQ(list.bytes(), static_cast<std::size_t>(std::ranges::count(map, '.')));
    }
    for (const Extent extent : taken) list.add(extent);
    EXPECT_EQ(list.take_all().size(), 1U);
    EXPECT_EQ(list.bytes(), 0U);
  });
}

struct Arena : testing::Test {
  static constexpr std::uint32_t kRegion = 3;
  static constexpr std::size_t kLimit = 16 * kLarge;

  Blob filled(char byte, std::size_t size = kLarge) const {
    return blob_of(*allocator, std::string(size, byte));
  }
  bool is_gone(const Blob& blob) const { return was_discarded(*file, blob.lease()->extent()); }

  std::shared_ptr<ArenaFile> file = ArenaFile::create();
  std::shared_ptr<Allocator> allocator = std::make_shared<Allocator>(file, kRegion, kLimit);
};

TEST_F(Arena, AnExtentNamesTheSameBytesToEveryMappingEvenAcrossWindows) {
  const Extent extent{.offset = limits::kWindowBytes - kLarge, .size = 2 * kLarge};
  std::ranges::fill(file->map(extent).bytes, std::byte{'a'});
  ArenaFile other(file->fd().duplicate());
  EXPECT_TRUE(text_of(other.map(extent).bytes) == std::string(extent.size, 'a'));
  EXPECT_EQ(text_of(other.map({.offset = limits::kWindowBytes, .size = 2}).bytes), "aa");
}

TEST_F(Arena, WritesToAPrivateViewStayThere) {
  for (const std::size_t size : {std::size_t{8}, kLarge}) {
    const Blob blob = filled('a', size);
    const memory::View view = blob.private_view();
    view.bytes[0] = std::byte{'b'};
    EXPECT_EQ(text_of(view.bytes.first(2)), "ba");
    EXPECT_EQ(text_of(blob).substr(0, 2), "aa");
  }
}

TEST_F(Arena, APrivateViewNeverShowsWhatAnEarlierOneHeld) {
  constexpr std::size_t kSize = 10 * limits::kMiB;
  allocator = std::make_shared<Allocator>(file, kRegion, 2 * kSize);
  for_seeds(3, [&](Random& random) {
    std::byte* kept = nullptr;
    for (char letter = 'a'; letter < 'm'; ++letter) {
      const Blob blob = filled(letter, kSize - (random.between(0, 1) * 5000));
      const memory::View view = blob.private_view();
      ASSERT_TRUE(text_of(view.bytes) == std::string(blob.size(), letter));
      if (random.one_in(3)) view.bytes[random.between(0, blob.size() - 1)] = std::byte{'!'};
      if (random.one_in(3)) view.bytes.back() = std::byte{'!'};
      const memory::View second = blob.private_view();
      ASSERT_TRUE(text_of(second.bytes) == std::string(blob.size(), letter));
      kept = second.bytes.data();
    }
    unsigned char is_resident = 0;
    EXPECT_EQ(::mincore(kept, 1, &is_resident), 0) << "an unwritten view stays mapped";
    allocator->trim();
  });
}

using AllocatorTest = Arena;

TEST_F(AllocatorTest, OnlyLargeBlobsGoToItsRegion) {
  EXPECT_FALSE(allocator->allocate(limits::kInlineBytes).lease());
  const Blob blob = allocator->allocate(limits::kInlineBytes + 1);
  ASSERT_TRUE(blob.lease());
  EXPECT_EQ(blob.size(), limits::kInlineBytes + 1);
  EXPECT_EQ(blob.lease()->extent().offset / limits::kRegionBytes, kRegion);
}

TEST_F(AllocatorTest, ReusesPagesButNotWhileAViewOfThemLives) {
  memory::View view = filled('a').view();
  const Blob other = filled('b');
  EXPECT_TRUE(text_of(view.bytes) == std::string(kLarge, 'a'));
  view = {};
  EXPECT_EQ(allocator->usage().cached, kLarge);
  EXPECT_TRUE(text_of(allocator->allocate(kLarge)) == std::string(kLarge, 'a'));
  EXPECT_EQ(allocator->usage().leased, kLarge);
  EXPECT_EQ(allocator->usage().ever_allocated, 3 * kLarge);
}

TEST_F(AllocatorTest, RefusesToPassItsLimitAndStaysUsable) {
  Blob all = allocator->allocate(kLimit);
  const std::string refusal = error_of([this] { allocator->allocate(kLarge); });
  EXPECT_TRUE(has(refusal, "128.0 KiB"));
  EXPECT_TRUE(has(refusal, "limit is 2.0 MiB"));
  all = {};
  EXPECT_EQ(allocator->allocate(kLimit).size(), kLimit);
}

TEST_F(AllocatorTest, CachedPagesCountTowardsItsLimit) {
  Blob first = allocator->allocate(kLimit / 2);
  const Blob fence = allocator->allocate(kLarge);
  first = {};
  const Blob larger = allocator->allocate((kLimit / 2) + kLarge);
  EXPECT_LE(allocator->usage().leased + allocator->usage().cached, kLimit);
}

TEST_F(AllocatorTest, TrimsOnlyFreePages) {
  const Blob kept = filled('a');
  const Extent freed = filled('b').lease()->extent();
  EXPECT_FALSE(was_discarded(*file, freed));
  allocator->trim();
  EXPECT_TRUE(was_discarded(*file, freed));
  EXPECT_EQ(allocator->usage().cached, 0U);
  EXPECT_TRUE(text_of(kept) == std::string(kLarge, 'a'));
}

TEST_F(AllocatorTest, KeepsAsMuchAsWasUsedSinceTheLastTrim) {
  allocator->allocate(4 * kLarge);
  const Time second = allocator->trim_if_due(Clock::now());
  EXPECT_EQ(allocator->usage().cached, 4 * kLarge);
  allocator->allocate(kLarge);
  EXPECT_EQ(allocator->trim_if_due(second - Duration(1)), second);
  EXPECT_EQ(allocator->usage().cached, 4 * kLarge);
  const Time third = allocator->trim_if_due(second);
  EXPECT_EQ(allocator->usage().cached, kLarge);
  allocator->trim_if_due(third);
  EXPECT_EQ(allocator->usage().cached, 0U);
}

TEST_F(AllocatorTest, AViewOutlivesTheAllocatorAndTheFile) {
  const memory::View view = filled('a').view();
  allocator.reset();
  file.reset();
  EXPECT_TRUE(text_of(view.bytes) == std::string(kLarge, 'a'));
}

TEST_F(AllocatorTest, RacingThreadsNeverShareAnExtent) {
  std::deque<std::jthread> threads;
  for (const char byte : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([this, byte] {
      Random random(static_cast<std::uint64_t>(byte));
      for (int round = 0; round < 200; ++round) {
        const Blob blob = filled(byte, random.between(kLarge, 2 * kLarge));
        if (random.one_in(10)) allocator->trim();
        ASSERT_TRUE(text_of(blob) == std::string(blob.size(), byte));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(allocator->usage().leased, 0U);
}

struct PeerRegionTest : Arena {
  memory::PeerRegion region{file, kRegion};
};

TEST_F(PeerRegionTest, KeepsOnlyWhatIsHeldWhenTheOwnerDies) {
  const Blob before = filled('a');
  const Blob held = filled('b', kLarge + 1);
  const Blob after = filled('c');
  region.hold(held.lease()->extent());
  region.owner_died();
  EXPECT_TRUE(is_gone(before));
  EXPECT_TRUE(is_gone(after));
  EXPECT_TRUE(text_of(held) == std::string(kLarge + 1, 'b'));
}

TEST_F(PeerRegionTest, GivesAnOrphanBackAtItsLastRelease) {
  const Blob blob = filled('a');
  const Extent extent = blob.lease()->extent();
  region.hold(extent);
  region.release(extent);
  EXPECT_FALSE(is_gone(blob)) << "its owner is alive";
  region.hold(extent);
  region.hold(extent);
  region.owner_died();
  region.release(extent);
  EXPECT_FALSE(is_gone(blob));
  region.release(extent);
  EXPECT_TRUE(is_gone(blob));
}

TEST_F(PeerRegionTest, LeavesOtherRegionsAlone) {
  const Blob below = blob_of(*std::make_shared<Allocator>(file, kRegion - 1), std::string(kLarge, 'a'));
  const Blob above = blob_of(*std::make_shared<Allocator>(file, kRegion + 1), std::string(kLarge, 'b'));
  for (const Blob& blob : {below, above}) region.hold(blob.lease()->extent());
  region.owner_died();
  for (const Blob& blob : {below, above}) {
    region.release(blob.lease()->extent());
    EXPECT_FALSE(is_gone(blob));
  }
}

struct AvailableMemory : testing::Test {
  AvailableMemory() {
    root.write("proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable:   500 kB\n");
  }

  void version2(const std::string& group, const std::string& limit, const std::string& usage) const {
    root.write("sys/fs/cgroup" + group + "/memory.max", limit + "\n");
    root.write("sys/fs/cgroup" + group + "/memory.current", usage + "\n");
  }
  std::uint64_t available() const { return sys::available_memory(root.path()); }

  TempFolder root;
};

TEST_F(AvailableMemory, IsUnlimitedWhenNothingCanBeRead) {
  EXPECT_EQ(sys::available_memory(root / "absent"), std::numeric_limits<std::uint64_t>::max());
}

TEST_F(AvailableMemory, IsTheMachinesUnlessACgroupIsTighter) {
  EXPECT_EQ(available(), 500 * limits::kKiB);
  root.write("proc/self/cgroup", "0::/job\n");
  version2("/job", "max", "100");
  EXPECT_EQ(available(), 500 * limits::kKiB);
  version2("/job", "99999999", "100");
  EXPECT_EQ(available(), 500 * limits::kKiB);
}

TEST_F(AvailableMemory, FollowsTheTightestCgroupAbove) {
  root.write("proc/self/cgroup", "0::/job/step\n");
  version2("/job/step", "9000", "1000");
  version2("/job", "10000", "7000");
  EXPECT_EQ(available(), 3000U);
  version2("", "10000", "10001");
  EXPECT_EQ(available(), 0U);
}

TEST_F(AvailableMemory, CountsPageCacheAsFree) {
  root.write("proc/self/cgroup", "0::/\n");
  version2("", "10000", "7000");
  root.write("sys/fs/cgroup/memory.stat", "anon 5\ninactive_file 200\nactive_file 30\n");
  EXPECT_EQ(available(), 3230U);
}

TEST(UsableCpus, IsTheLeastOfTheMaskAndEveryQuota) {
  const TempFolder root;
  const unsigned mask = sys::usable_cpus(root.path());
  root.write("proc/self/cgroup", "4:cpu,cpuacct:/job\n0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/job/cpu.max", "25600000000 100000\n");
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(sys::usable_cpus(root.path()), mask);
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(sys::usable_cpus(root.path()), 1U);
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(sys::usable_cpus(root.path()), 1U);
}

TEST_F(AvailableMemory, ReadsVersion1) {
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job\n");
  root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "10000\n");
  root.write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "7000\n");
  root.write("sys/fs/cgroup/memory/job/memory.stat",
             "active_file 1\ntotal_inactive_file 200\ntotal_active_file 30\n");
  EXPECT_EQ(available(), 3230U);
}

}  // namespace
}  // namespace shoal::test
