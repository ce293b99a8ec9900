// Two protected ends, with the test in the middle to carry their bytes.
#include <sys/socket.h>

#include <array>
#include <thread>

#include "loopback.h"
#include "shoal/sys/socket.h"
#include "support.h"

namespace shoal::sys {
namespace {

LinkKey key_of(bool is_caller, char fill = 'k') {
  return {.secret = std::string(32, fill), .is_caller = is_caller};
}

std::string drain(const Fd& socket) {
  std::string bytes(limits::kMiB, '\0');
  const ssize_t size = ::recv(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  return bytes.substr(0, static_cast<std::size_t>(std::max<ssize_t>(0, size)));
}

void pour(const Fd& socket, std::string_view bytes) {
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

struct TappedEnd {
  explicit TappedEnd(LinkKey key, std::pair<Fd, Fd> ends = socket_pair())
      : socket({std::move(ends.first), std::move(key)}), wire(std::move(ends.second)) {}

  std::string records_of(const std::string& text) {
    socket.send({.bytes = text, .fds = {}});
    return drain(wire);
  }

  std::vector<std::string> hear(std::string_view records) {
    pour(wire, records);
    std::vector<std::string> texts;
    while (auto packet = socket.receive()) texts.push_back(std::move(packet->bytes));
    return texts;
  }

  // Whether a wait would return at once.
  [[nodiscard]] bool wakes() const {
    Poller poller;
    socket.watch(poller);
    poller.wait(Time::min());
    return poller.was_ready(socket.fd());
  }

  PacketSocket socket;
  Fd wire;
};

struct TappedLink {
  void shake_hands() {
    listener.hear(drain(caller.wire));
    caller.hear(drain(listener.wire));
    listener.hear(drain(caller.wire));
  }

  TappedEnd caller{key_of(true)};
  TappedEnd listener{key_of(false)};
};

using Texts = std::vector<std::string>;

// `spoil` gets the records of three packets, of which the first `good` must still come.
template <class Spoil>
void expect_refusal(std::size_t good, const Spoil& spoil) {
  TappedLink link;
  link.shake_hands();
  const Texts texts{"first", "second", "third"};
  Texts records;
  for (const std::string& text : texts) records.push_back(link.caller.records_of(text));
  const std::string said = test::stderr_of([&] {
    // A length that was raised shows only once that much has come.
    const std::string more = link.caller.records_of(std::string(20'000, 'x'));
    EXPECT_EQ(link.listener.hear(spoil(records, link) + more),
              Texts(texts.begin(), texts.begin() + static_cast<std::ptrdiff_t>(good)));
    EXPECT_EQ(link.caller.hear(drain(link.listener.wire)), Texts{});
  });
  EXPECT_TRUE(test::has(said, "was ended: a message on the link was changed or replayed"));
  EXPECT_TRUE(link.listener.socket.closed());
  EXPECT_TRUE(test::has(link.listener.socket.trouble(), "changed or replayed"));
  EXPECT_TRUE(test::has(link.caller.socket.trouble(), "changed or replayed"));
  link.listener.socket.send({.bytes = "more", .fds = {}});
  EXPECT_FALSE(link.listener.socket.has_unsent());
}

TEST(TlsTest, AnyChangedByteEndsTheLinkAndGivesNothing) {
  TappedLink sample;
  sample.shake_hands();
  const std::string record = sample.caller.records_of("second");
  EXPECT_FALSE(test::has(record, "second"));
  for (std::size_t at = 0; at < record.size(); ++at) {
    SCOPED_TRACE(at);
    expect_refusal(1, [at](Texts& records, TappedLink& /*link*/) {
      records[1][at] ^= 1;
      return records[0] + records[1] + records[2];
    });
  }
}

TEST(TlsTest, SoDoesARecordThatIsReplayedDroppedOrReflected) {
  expect_refusal(2, [](Texts& all, TappedLink& /*link*/) { return all[0] + all[1] + all[1] + all[2]; });
  expect_refusal(1, [](Texts& all, TappedLink& /*link*/) { return all[0] + all[2]; });
  TappedLink link;
  link.shake_hands();
  test::stderr_of([&] { EXPECT_EQ(link.caller.hear(link.caller.records_of("echo")), Texts{}); });
  EXPECT_TRUE(test::has(link.caller.socket.trouble(), "changed or replayed"));
}

TEST(TlsTest, AWholeSessionCannotBePlayedAgainEvenWithTheSameKey) {
  TappedLink link;
  link.caller.socket.send({.bytes = "run this", .fds = {}});
  const std::string hello = drain(link.caller.wire);
  link.listener.hear(hello);
  link.caller.hear(drain(link.listener.wire));
  const std::string rest = drain(link.caller.wire);
  EXPECT_EQ(link.listener.hear(rest), Texts{"run this"});
  TappedEnd again(key_of(false));
  test::stderr_of([&] { EXPECT_EQ(again.hear(hello + rest), Texts{}); });
  EXPECT_TRUE(test::has(again.socket.trouble(), "changed or replayed"));
}

TEST(TlsTest, AnotherKeyGetsNothing) {
  TappedLink link{.caller = TappedEnd(key_of(true, 'x'))};
  link.listener.socket.send({.bytes = "news", .fds = {}});
  test::stderr_of([&] { link.shake_hands(); });
  EXPECT_TRUE(link.caller.socket.closed());
  EXPECT_TRUE(test::has(link.listener.socket.trouble(), "sets up the link"));
}

TEST(TlsTest, AStreamThatIsCutShortEndsWithItsLastWholePacket) {
  TappedLink link;
  link.shake_hands();
  const std::string whole = link.caller.records_of("whole");
  EXPECT_EQ(link.listener.hear(whole + link.caller.records_of("part").substr(0, 20)), Texts{"whole"});
  EXPECT_FALSE(link.listener.wakes());
  ::shutdown(link.listener.wire.get(), SHUT_WR);
  EXPECT_FALSE(link.listener.socket.receive());
  EXPECT_TRUE(link.listener.socket.closed());
  EXPECT_EQ(link.listener.socket.trouble(), "");
  EXPECT_EQ(link.caller.hear(link.listener.records_of("still")), Texts{"still"});
}

TEST(TlsTest, AnEndThatWaitsForTheHandshakeSleeps) {
  TappedLink link;
  for (TappedEnd* end : {&link.caller, &link.listener}) {
    end->socket.send({.bytes = "early", .fds = {}});
    EXPECT_TRUE(end->socket.has_unsent());
    EXPECT_FALSE(end->wakes());
  }
  link.listener.hear(drain(link.caller.wire));
  link.caller.hear(drain(link.listener.wire));
  EXPECT_EQ(link.listener.hear(drain(link.caller.wire)), Texts{"early"});
  EXPECT_EQ(link.caller.hear(drain(link.listener.wire)), Texts{"early"});
}

TEST(TlsTest, BytesThatWereReadAheadWakeAPoller) {
  TappedLink link;
  link.shake_hands();
  pour(link.listener.wire, link.caller.records_of(std::string(16 * limits::kKiB, 'x')));
  pour(link.listener.wire, link.caller.records_of(std::string(30'000, 'y')));
  ASSERT_TRUE(link.listener.socket.receive());
  EXPECT_FALSE(wait_for(link.listener.socket.fd(), POLLIN, Time::min()));
  EXPECT_TRUE(link.listener.wakes());
  ASSERT_TRUE(link.listener.socket.receive());
  EXPECT_FALSE(link.listener.wakes());
}

// In parts of any size, and waiting only as an owner would.
void move_all(const Stream& stream, std::string& bytes, bool sends, std::uint64_t seed) {
  test::Random random(seed);
  Poller poller;
  for (std::size_t done = 0; done < bytes.size() || (sends && stream.has_unsent());) {
    stream.watch(poller, sends && done < bytes.size());
    poller.wait(test::patience());
    ASSERT_TRUE(poller.was_ready(stream.fd()));
    stream.flush();
    std::vector<iovec> parts;
    for (std::size_t at = done; at < bytes.size() && parts.size() < 8; at += parts.back().iov_len) {
      const std::size_t size = random.between(parts.empty() ? 1 : 0, random.one_in(2) ? 30 : 70'000);
      parts.push_back(part(&bytes[at], std::min(size, bytes.size() - at)));
    }
    if (parts.empty()) continue;
    const Stream::Result moved = sends ? stream.send(parts) : stream.receive(parts);
    ASSERT_FALSE(moved.failed);
    if (sends) std::fill_n(&bytes[done], moved.bytes, '?');  // what was taken is the caller's again
    done += moved.bytes;
  }
}

TEST(TlsTest, AThreadSendsWhileAnotherReceives) {
  auto ends = test::tcp_pair();
  const std::array streams{Stream({std::move(ends.first), key_of(true)}),
                           Stream({std::move(ends.second), key_of(false)})};
  while (!streams[0].can_send() || !streams[1].can_send()) {
    std::string nothing;
    for (const Stream& stream : streams) ASSERT_FALSE(stream.receive(nothing).failed);
  }
  const std::string bytes = test::Random(0).bytes(3'000'000);
  std::array given{bytes, bytes};
  std::array got{std::string(bytes.size(), '\0'), std::string(bytes.size(), '\0')};
  {
    std::vector<std::jthread> threads;
    for (const std::size_t end : {0U, 1U}) {
      threads.emplace_back([&, end] { move_all(streams[end], given[end], true, end); });
      threads.emplace_back([&, end] { move_all(streams[end], got[end], false, 2 + end); });
    }
  }
  EXPECT_TRUE(got[0] == bytes && got[1] == bytes);
}

TEST(TlsTest, AKeyIsReplacedBeforeItHasEncryptedTooMuch) {
  auto ends = socket_pair();
  const auto tap = socket_pair();
  TlsSession sender(tap.first.get(), key_of(true), 3);
  const Stream receiver({std::move(ends.first), key_of(false)});
  std::string got;
  std::vector<std::size_t> sizes;
  while (sizes.size() < 6) {
    const std::array parts{part("x", 1)};
    const bool was_established = sender.is_established();
    sender.send(std::span(parts).first(was_established ? 1 : 0));
    const std::string records = drain(tap.second);
    if (was_established) sizes.push_back(records.size());
    pour(ends.second, records);
    ASSERT_FALSE(receiver.receive(got).failed);
    pour(tap.second, drain(ends.second));
  }
  EXPECT_EQ(got, "xxxxxx");
  const std::size_t with_update = sizes[0] + 27;  // a record of five bytes
  EXPECT_EQ(sizes, (std::vector{sizes[0], sizes[0], with_update, sizes[0], sizes[0], with_update}));
}

}  // namespace
}  // namespace shoal::sys
