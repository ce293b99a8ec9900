// Packets, and what two object managers say to each other.
#include "feed.h"
#include "shoal/base/error.h"
#include "shoal/sys/socket.h"
#include "shoal/wire/bulk_connection.h"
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

std::string bulk_header(std::uint64_t kind, std::uint64_t question, std::uint32_t host, std::uint64_t size) {
  return raw(kind, question, wire::BlobName{.host = host, .number = 1, .size = kAskedBytes},
             memory::Extent{.size = size});
}

// It has blob 1 of its own host, and of every other.
struct BulkOwner final : wire::BulkConnection::Owner {
  [[nodiscard]] std::uint32_t own_host() const override { return 0; }
  memory::Blob find(std::uint64_t number) override {
    return memory::Blob(std::string(number == 1 ? kAskedBytes : 0, 'x'));
  }
  void forward(const wire::BlobName& blob, memory::Extent part,
               wire::BulkConnection::Answer answer) override {
    invariant(part.size <= limits::kFetchBytes && part.offset + part.size <= blob.size,
              "a part is in its blob");
    answer(memory::Blob(std::string(blob.number == 1 ? part.size : 0, 'x')).view());
  }
  void on_refused(std::uint32_t /*host*/, wire::PartRequest request) override { request.done("refused"); }
};

// This end has asked for two parts.
void receive_bulk(std::string_view input) {
  auto ends = brief_tcp_pair();
  BulkOwner owner;
  const auto connection =
      std::make_shared<wire::BulkConnection>(owner, 1, std::move(ends.first), Duration::max());
  std::size_t answers = 0;
  for (const std::uint64_t number : {1U, 2U}) {
    connection->ask({.blob = {.host = 1, .number = number, .size = kAskedBytes},
                     .part = {.size = kAskedBytes},
                     .room = [] { return memory::Blob(std::string(kAskedBytes, '\0')).view(); },
                     .done = [&answers](const std::string& /*trouble*/) { ++answers; }});
  }
  in_pieces(input, [&](std::string_view piece) {
    send_to(ends.second, piece);
    for (std::size_t step = 0; step <= piece.size() / 128; ++step) connection->move();
  });
  invariant(answers + connection->take_unanswered().size() == 2, "each request is answered once");
}

}  // namespace

Target packets() { return {"packets", receive_packets, {packet("status") + packet("") + packet("glance")}}; }

Target bulk() {
  const std::string bytes = bulk_header(1, 2, 1, kAskedBytes) + std::string(kAskedBytes, 'y');
  const std::string refusal = bulk_header(2, 1, 1, kAskedBytes);
  const std::string questions = bulk_header(0, 1, 0, 10) + bulk_header(0, 2, 2, 10);
  return {"bulk", receive_bulk, {questions + bytes + bulk_header(3, 0, 0, 0) + refusal}};
}

}  // namespace shoal::fuzz
