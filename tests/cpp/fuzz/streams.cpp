// Packets, and what two object managers say to each other.
#include "feed.h"
#include "shoal/base/error.h"
#include "shoal/sys/socket.h"
#include "shoal/wire/tcp_link.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

std::string packet(const std::string& bytes) {
  return raw(static_cast<std::uint32_t>(bytes.size()), std::uint32_t{0}) + bytes;
}

void receive_packets(std::string_view input) {
  auto ends = sys::socket_pair();
  sys::PacketSocket socket(std::move(ends.first));
  std::string taken;
  in_pieces(input, [&](std::string_view piece) {
    send_to(ends.second, piece);
    while (const auto got = socket.receive()) taken += packet(got->bytes);
  });
  invariant(input.starts_with(taken), "packets are what was sent");
}

constexpr std::uint64_t kAskedBytes = 100;

std::string bulk_header(std::uint64_t kind, std::uint64_t number, std::uint64_t size) {
  return raw(kind, number, memory::Extent{.size = size});
}

// This end has blob 1, and has asked for two blobs of the other's.
void receive_bulk(std::string_view input) {
  const auto allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0);
  const auto link = std::make_shared<wire::TcpLink>(sys::Fd(), 1, nullptr);
  auto ends = brief_tcp_pair();
  wire::BulkConnection connection(1, std::move(ends.first), Duration::max(), [](std::uint64_t number) {
    return memory::Blob(std::string(number == 1 ? kAskedBytes : 0, 'x'));
  });
  int answers = 0;
  for (const std::uint64_t number : {1U, 2U}) {
    const wire::BlobRef ref{.extent = {.offset = number, .size = kAskedBytes}};
    const auto mirror = std::make_shared<wire::Mirror>(link, ref, allocator->set_aside(kAskedBytes),
                                                       allocator->file(), nullptr);
    const auto done = [&answers, it = mirror.get()](const std::string& trouble) {
      invariant(trouble.empty() == it->is_here(), "a fetch succeeds if the bytes have come");
      ++answers;
    };
    for (const memory::Extent part : mirror->take({.mirror = {}, .ranges = {{.size = 1}}, .done = done}))
      connection.ask(mirror, part);
  }
  in_pieces(input, [&](std::string_view piece) {
    send_to(ends.second, piece);
    for (std::size_t step = 0; step <= piece.size() / 128; ++step) connection.move();
  });
  connection.fail("it has ended");
  invariant(answers == 2, "each fetch is answered once");
}

}  // namespace

Target packets() { return {"packets", receive_packets, {packet("status") + packet("") + packet("glance")}}; }

Target bulk() {
  const std::string bytes = bulk_header(1, 1, kAskedBytes) + std::string(kAskedBytes, 'y');
  return {"bulk", receive_bulk, {bulk_header(0, 1, 10) + bytes + bulk_header(0, 2, 10) + bytes}};
}

}  // namespace shoal::fuzz
