// The codec, for every message. An input is which variant, the type, and the body.
#include <array>

#include "shoal/agent/tree_messages.h"
#include "shoal/rpc/relay_messages.h"
#include "shoal/transfer/peer_mappings.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

memory::Blob attachment() {
  return memory::Blob(std::make_shared<memory::Lease>(nullptr, memory::Extent{.size = 1}));
}

template <class Variant>
void round_trip(wire::Frame& frame) {
  wire::Frame once = wire::encode(wire::decode<Variant>(frame));
  invariant(once.type == frame.type && once.body.size() <= frame.body.size(), "decoding invents nothing");
  const wire::Frame expected = once;
  const wire::Frame twice = wire::encode(wire::decode<Variant>(once));
  invariant(twice.body == expected.body && twice.attachments.size() == expected.attachments.size(),
            "a message survives the codec");
}

template <class... Variants>
struct Codecs {
  static void run(std::string_view input) {
    if (input.size() < 2) return;
    wire::Frame frame{.type = static_cast<std::uint8_t>(input[1]),
                      .body = std::string(input.substr(2)),
                      .attachments = {attachment(), attachment()}};
    constexpr std::array kTrips{round_trip<Variants>...};
    kTrips.at(static_cast<std::uint8_t>(input[0]) % kTrips.size())(frame);
  }

  // All zeros is each message with nothing in it.
  static std::vector<std::string> seeds() {
    std::vector<std::string> all;
    for (char variant = 0; const std::size_t types : {std::variant_size_v<Variants>...}) {
      for (std::size_t type = 0; type < types; ++type)
        all.push_back(raw(variant, static_cast<char>(type)) + std::string(160, '\0'));
      ++variant;
    }
    return all;
  }
};

using All =
    Codecs<rpc::ToSequencer, rpc::FromSequencer, rpc::ToAgent, rpc::FromAgent, rpc::ToRelay, rpc::FromRelay,
           agent::ToChild, agent::ToHead, std::variant<transfer::SharedTensors>, agent::ToParent>;

}  // namespace

Target messages() { return {"messages", All::run, All::seeds()}; }

}  // namespace shoal::fuzz
