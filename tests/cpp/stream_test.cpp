#include "shoal/sys/stream.h"

#include <array>
#include <climits>
#include <thread>

#include "shoal/sys/socket.h"
#include "support.h"

namespace shoal::sys {
namespace {

struct StreamTest : testing::Test {
  std::pair<Fd, Fd> ends = socket_pair();
};

// Of random sizes, and some empty.
std::vector<iovec> cut_up(const std::string& bytes, std::size_t longest, test::Random& random) {
  std::vector<iovec> parts;
  for (std::size_t at = 0; at < bytes.size(); at += parts.back().iov_len) {
    const std::size_t size = random.one_in(4) ? 0 : random.between(1, longest);
    parts.push_back(part(&bytes[at], std::min(size, bytes.size() - at)));
  }
  return parts;
}

TEST_F(StreamTest, BothEndsResumeAnywhereInTheirParts) {
  const Stream near(std::move(ends.first));
  const Stream far(std::move(ends.second));
  test::for_seeds(4, [&](test::Random& random) {
    const std::string bytes = random.bytes(600'000);
    std::string arrived(bytes.size(), '\0');
    ASSERT_GT(cut_up(bytes, 1000, random).size(), std::size_t{IOV_MAX});
    for (std::size_t sent = 0, received = 0; received < bytes.size();) {
      std::vector<iovec> from = cut_up(bytes, 1000, random);
      std::vector<iovec> to = cut_up(arrived, 100, random);
      if (sent < bytes.size()) sent += near.send(from, sent).bytes;
      const Stream::Result read = far.receive(to, received);
      ASSERT_GT(read.bytes, 0U);
      received += read.bytes;
    }
    EXPECT_TRUE(arrived == bytes);
  });
}

TEST_F(StreamTest, TellsHavingToWaitFromTheEndAndFromAnError) {
  const Stream near(std::move(ends.first));
  std::string buffer;
  EXPECT_FALSE(near.receive(buffer).failed);
  ends.second = {};
  const Stream::Result end = near.receive(buffer);
  EXPECT_TRUE(end.failed);
  EXPECT_EQ(end.error, 0);
  std::array parts{part("x", 1)};
  const Stream::Result broken = near.send(parts);
  EXPECT_TRUE(broken.failed);
  EXPECT_EQ(broken.error, EPIPE);
  EXPECT_EQ(buffer, "");
}

TEST_F(StreamTest, APacketThatGoesInPiecesBringsItsDescriptorsOnce) {
  PacketSocket near(std::move(ends.first));
  PacketSocket far(std::move(ends.second));
  const std::array<Event, 2> events;
  const std::string bytes = test::Random(0).bytes(600'000);
  for (const Event& event : events) {
    Packet packet{.bytes = bytes, .fds = {}};
    packet.fds.push_back(event.fd().duplicate());
    near.send(std::move(packet));
  }
  ASSERT_TRUE(near.has_unsent());
  const std::jthread flusher([&near] { EXPECT_FALSE(near.receive(test::patience())); });
  for (const Event& event : events) {
    std::optional<Packet> packet = far.receive(test::patience());
    ASSERT_TRUE(packet);
    EXPECT_TRUE(packet->bytes == bytes);
    Event(std::move(packet->fds.at(0))).raise();
    EXPECT_TRUE(test::is_raised(event));
  }
  EXPECT_FALSE(far.receive(Clock::now()));
  far = PacketSocket(Fd());
}

TEST_F(StreamTest, APollerTellsWhatWasReadyAndThenForgetsIt) {
  const std::array<Event, 3> events;
  events[0].raise();
  events[2].raise();
  Poller poller;
  for (const int fd : {events[2].fd().get(), -1, events[1].fd().get(), events[0].fd().get()})
    poller.watch(fd);
  poller.watch_stream(ends.first.get(), true);
  poller.watch_stream(ends.second.get(), false);
  poller.wait(kNever);
  EXPECT_EQ(poller.events_of(events[0].fd().get()), POLLIN);
  EXPECT_EQ(poller.events_of(events[2].fd().get()), POLLIN);
  EXPECT_EQ(poller.events_of(ends.first.get()), POLLOUT);
  for (const int fd : {events[1].fd().get(), ends.second.get(), -1}) EXPECT_FALSE(poller.was_ready(fd));
  poller.wait(Time::min());
  EXPECT_FALSE(poller.was_ready(events[0].fd().get()));
}

}  // namespace
}  // namespace shoal::sys
