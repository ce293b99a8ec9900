// Frames, blob references and a link's own frames, over both transports.
#include <array>

#include "feed.h"
#include "shoal/base/error.h"
#include "shoal/wire/shared_memory_link.h"
#include "shoal/wire/tree_link.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

constexpr std::uint32_t kWorker = 1;
constexpr std::size_t kLent = 2 * limits::kInlineBytes;

std::string frame(std::uint16_t type, std::uint64_t call, std::uint64_t parent, const std::string& body,
                  const std::vector<wire::BlobRef>& refs = {}) {
  std::string bytes = raw(wire::kVersion, type, kWorker, static_cast<std::uint32_t>(body.size()),
                          static_cast<std::uint32_t>(refs.size()), call, parent);
  for (const wire::BlobRef& ref : refs) bytes += raw(ref);
  return bytes + body;
}

std::vector<std::string> seeds() {
  const wire::BlobRef ref{
      .id = 7, .extent = {.offset = limits::kRegionBytes, .size = kLent}, .host = kWorker};
  const std::string fetch = frame(0xfffe, 9, 1, raw(memory::Extent{.size = 100}));
  return {frame(3, 1, 0, "a body") + frame(0, 2, 1, ""),
          frame(3, 1, 0, "refs", {ref, {.id = 1}, ref}) + frame(0xfffd, 2, 0, "trouble"),
          fetch + frame(0xffff, 1, 0, "")};
}

// As the driver: it lends one blob, and reads and passes back what it gets.
template <class Write>
void converse(wire::FramedLink& link, memory::Allocator& allocator, std::string_view input,
              const Write& write) {
  const std::unique_ptr<wire::Link, void (*)(wire::Link*)> closer(&link, [](auto* it) { it->close(); });
  link.send({.attachments = {allocator.allocate(kLent)}}, wire::Urgency::kNow);
  in_pieces(input, [&](std::string_view piece) {
    write(piece);
    for (wire::Frame got; link.receive(got); link.send(got, wire::Urgency::kNow)) {
      for (const memory::Blob& blob : got.attachments) {
        invariant(blob.size() <= limits::kRegionBytes, "an allocator could have made it");
        blob.lease()->fetch({{.size = 1}}, [](const std::string& /*trouble*/) {});
        const memory::View view = blob.view();
        for (const volatile std::byte* end : {&view.bytes.front(), &view.bytes.back()}) {
          [[maybe_unused]] const std::byte touched = *end;
        }
      }
    }
  });
}

void over_memory(std::string_view input) {
  const auto allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0);
  const sys::Fd rings = wire::SharedMemoryLink::create_memory();
  const sys::Mapping peer(rings, 0, 2 * sizeof(wire::ByteRing));
  const auto link = std::make_shared<wire::SharedMemoryLink>(
      rings, wire::SharedMemoryLink::End::kDriver, kWorker,
      wire::Bell(wire::Bell::create_memory(), sys::Event()), allocator->file());
  converse(*link, *allocator, input,
           [&peer](std::string_view piece) { peer.as<std::array<wire::ByteRing, 2>>()[1].write(piece); });
}

void over_tree(std::string_view input) {
  const auto allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0);
  const auto objects = std::make_shared<wire::ObjectManager>(0, allocator, [](std::uint32_t /*host*/) {});
  const std::unique_ptr<wire::ObjectManager, void (*)(wire::ObjectManager*)> stopper(
      objects.get(), [](auto* it) { it->stop(); });
  wire::TreeNode node(wire::TreeNode::kRoot);
  const auto link = std::make_shared<wire::TreeLink>(node, kWorker, objects);
  converse(*link, *allocator, input,
           [&link](std::string_view piece) { link->give(memory::Blob(std::string(piece))); });
}

}  // namespace

Target memory_link() { return {"memory_link", over_memory, seeds()}; }
Target tree_link() { return {"tree_link", over_tree, seeds()}; }

}  // namespace shoal::fuzz
