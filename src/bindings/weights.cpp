// Reshard plans, and the two ends of a push.
#include "bindings/arrays.h"
#include "shoal/memory/footprint.h"
#include "shoal/transfer/proof.h"
#include "shoal/transfer/receiver.h"
#include "shoal/transfer/sender.h"

namespace shoal::bindings {
namespace {

using layout::Reshard;
using layout::Sizes;
using PyTable = std::tuple<std::vector<std::string>, std::vector<std::uint32_t>, std::vector<std::int32_t>>;
using PyKind = std::tuple<std::string, std::size_t, Sizes, std::vector<std::pair<Sizes, Sizes>>>;
using PyHolding = std::tuple<std::string, std::uint32_t, std::vector<PyKind>>;
using PyEndMemory = ProcessLocal<std::shared_ptr<const transfer::EndMemory>>;
using PySegment = std::tuple<int, int, Sizes, int, Sizes, Sizes, std::string, int>;
using PyConnection = std::pair<std::string, double>;
using PyPeer = std::tuple<std::string, std::variant<const PyEndMemory*, PyConnection>, std::uint32_t,
                          std::uint32_t, bool, bool, bool>;

struct PyPlan {
  std::shared_ptr<const Reshard> plan;
};

struct PyArrays {
  std::vector<memory::Array> arrays;
};

struct PyCopyEngine {
  [[nodiscard]] transfer::CopyEngine& engine() const { return *held.get(); }
  [[nodiscard]] transfer::Rendezvous& rendezvous() const { return engine().rendezvous(); }
  [[nodiscard]] transfer::SampleLayout sample_layout() const {
    return transfer::SpotCheck::sample_layout(engine().plan().holdings());
  }

  ProcessLocal<std::shared_ptr<transfer::CopyEngine>> held;
};

template <class End>
struct PyEnd : PyCopyEngine {
  template <class... Options>
  explicit PyEnd(const PyPlan& plan, Options... options)
      : PyCopyEngine{decltype(held)(std::make_shared<End>(plan.plan, options...))} {}

  [[nodiscard]] End& end() const { return static_cast<End&>(engine()); }
  // Runs one of the core's waits for at most that long. False if it needs more.
  template <auto Wait>
  [[nodiscard]] bool within(double seconds) const {
    return without_gil([&, &own = end()] { return (own.*Wait)(deadline_in(seconds)); });
  }
};

using PySender = PyEnd<transfer::Sender>;
using PyReceiver = PyEnd<transfer::Receiver>;

layout::Table to_table(PyTable& columns) {
  auto& [names, kinds, ties] = columns;
  if (kinds.size() != names.size() || ties.size() != names.size()) throw BadInput("a description is damaged");
  layout::Table table(names.size());
  for (std::size_t row = 0; row < table.size(); ++row)
    table[row] = {.name = std::move(names[row]), .kind = kinds[row], .tie = ties[row]};
  return table;
}

layout::Kind to_kind(const PyKind& kind) {
  const auto& [dtype, item_size, shape, boxes] = kind;
  return {.dtype = dtype,
          .item_size = item_size,
          .shape = shape,
          .shards = transformed(boxes, kFromTuple<layout::Box>)};
}

layout::Holding to_holding(const PyHolding& holding) {
  const auto& [label, table, kinds] = holding;
  return {.label = label, .table = table, .kinds = transformed(kinds, to_kind)};
}

Reshard::Side side_of(bool is_source) { return is_source ? Reshard::Side::kSource : Reshard::Side::kTarget; }

void make_plan(PyPlan* self, std::vector<PyTable> tables, std::string source_name,
               const std::vector<PyHolding>& sources, const std::vector<PyHolding>& targets, bool is_source,
               std::uint32_t index) {
  auto plan = without_gil([&] {
    layout::Holdings holdings{.source_name = std::move(source_name),
                              .sources = transformed(sources, to_holding),
                              .targets = transformed(targets, to_holding)};
    holdings.tables = transformed(tables, to_table);
    return std::make_shared<const Reshard>(std::move(holdings), side_of(is_source), index);
  });
  new (self) PyPlan{std::move(plan)};
}

nb::typed<nb::list, PySegment> list_segments(const PyPlan& self, std::uint32_t source, std::uint32_t target,
                                             std::size_t most_bytes) {
  if (target >= self.plan->holdings().targets.size()) throw BadInput("the plan has no such target");
  nb::list segments;
  for (layout::Segments walk(*self.plan, source, target, most_bytes); walk.current() != nullptr;
       walk.advance()) {
    const layout::Segment& segment = *walk.current();
    segments.append(nb::make_tuple(segment.tensor, segment.source_shard, segment.from, segment.target_shard,
                                   segment.to, segment.extent, segment.target_kind->dtype, segment.bytes()));
  }
  return segments;
}

std::shared_ptr<transfer::Connection> to_connection(const std::optional<PyConnection>& way) {
  if (!way) return nullptr;
  return std::make_shared<transfer::Connection>(way->first, deadline_in(way->second) - Clock::now());
}

transfer::Peer to_peer(const PyPeer& tuple) {
  const auto& [label, way, target, host, is_external, is_forwarded, is_passed_on] = tuple;
  const auto* memory = std::get_if<const PyEndMemory*>(&way);
  return {.label = label,
          .memory = memory != nullptr ? (*memory)->get() : nullptr,
          .connection = memory != nullptr ? nullptr : to_connection(std::get<PyConnection>(way)),
          .target = target,
          .host = host,
          .is_external = is_external,
          .is_forwarded = is_forwarded,
          .is_passed_on = is_passed_on};
}

transfer::Shards to_shards(std::vector<PyArray>& shards) { return transformed(shards, to_array); }

void bind_plan(nb::module_& module) {
  nb::class_<PyPlan>(module, "Plan")
      .def("__init__", &make_plan, "tables"_a, "source_name"_a, "sources"_a, "targets"_a, "is_source"_a,
           "index"_a)
      .def("faults", [](const PyPlan& self) { return self.plan->faults(); })
      .def("name_of",
           [](const PyPlan& self, std::uint32_t tensor) { return std::string(self.plan->name_of(tensor)); })
      .def("own_tensors", [](const PyPlan& self) { return self.plan->own_tensors(); })
      .def("replicas",
           [](const PyPlan& self) {
             return transformed(self.plan->replicas(), [](const Reshard::Replica& one) {
               return std::tuple(one.key, one.entry, one.shard);
             });
           })
      .def("compare",
           [](const PyPlan& self, const std::vector<nb::bytes>& samples) {
             return self.plan->compare(transformed(samples, to_string));
           })
      .def("segments", &list_segments, "source"_a, "target"_a, "most_bytes"_a);
  module.def("sample_places", &memory::sample_places);
  module.def("find_overlap",
             [](std::vector<PyArray> arrays) { return memory::find_overlap(to_shards(arrays)); });
  module.def("checksum", [](PyArray tuple) {
    const memory::Array array = to_array(tuple);
    return copy_bytes(array.bytes(), [&] { return memory::checksum(array); });
  });
  module.def("shared_file", [](std::uint64_t size) {
    return without_gil([size] { return sys::reserved_file("shoal-shared", size).release(); });
  });
}

void bind_copy_engine(nb::module_& module) {
  using transfer::EndMemory;
  nb::class_<PyEndMemory>(module, "EndMemory")
      .def("__init__", [](PyEndMemory* self) { new (self) PyEndMemory(std::make_shared<const EndMemory>()); })
      .def("__init__",
           [](PyEndMemory* self, pid_t pid, int fd, std::uint64_t token) {
             new (self) PyEndMemory(
                 std::make_shared<const EndMemory>(transfer::Address{.pid = pid, .fd = fd, .token = token}));
           })
      .def("address",
           [](const PyEndMemory& self) {
             const transfer::Address& address = self.get()->address();
             return std::tuple(address.pid, address.fd, address.token);
           })
      .def("close", [](const PyEndMemory& self) { self.get()->close(); });

  nb::class_<PyCopyEngine>(module, "CopyEngine")
      .def(
          "meet",
          [](const PyCopyEngine& self, const PyEndMemory& own, const std::vector<PyPeer>& senders,
             const std::vector<PyPeer>& receivers, const std::optional<PyConnection>& upstream,
             const std::optional<PyConnection>& downstream, bool spans_hosts, std::size_t longest_chain) {
            self.engine().meet(own.get(), {.senders = transformed(senders, to_peer),
                                           .receivers = transformed(receivers, to_peer),
                                           .upstream = to_connection(upstream),
                                           .downstream = to_connection(downstream),
                                           .spans_hosts = spans_hosts,
                                           .longest_chain = longest_chain});
          },
          "own"_a, "senders"_a, "receivers"_a, "upstream"_a.none(), "downstream"_a.none(), "spans_hosts"_a,
          "longest_chain"_a)
      .def(
          "open_connection",
          [](const PyCopyEngine& self, std::size_t peer, const PySocket& socket) {
            self.rendezvous().io()->open(peer, to_socket(socket));
          },
          "peer"_a, "socket"_a, "Peers are the other side's ends, and then upstream and downstream.")
      .def(
          "closed_connections",
          [](const PyCopyEngine& self) {
            const transfer::Rendezvous& own = self.rendezvous();
            std::vector<std::pair<std::size_t, bool>> closed;
            for (std::size_t peer = 0; peer < own.connections().size(); ++peer) {
              if (const auto& one = own.connections()[peer]; one && !one->is_open())
                closed.emplace_back(peer, own.status_of(*one).stage != transfer::Stage::kAbsent);
            }
            return closed;
          },
          "Each one's peer, and whether that was heard in this push.")
      .def("begin", [](const PyCopyEngine& self, std::uint64_t series,
                       std::uint64_t number) { self.engine().begin({.series = series, .number = number}); })
      .def("bind_steady",
           [](const PyCopyEngine& self, std::vector<std::pair<std::uint32_t, std::vector<PyArray>>> tensors) {
             std::vector<transfer::Shards> steady(self.engine().steady().size());
             for (auto& [tensor, shards] : tensors) steady.at(tensor) = to_shards(shards);
             self.engine().bind_steady(std::move(steady));
           })
      .def("bind", [](const PyCopyEngine& self, std::uint32_t tensor,
                      std::vector<PyArray> shards) { self.engine().bind(tensor, to_shards(shards)); })
      .def("disconnect", [](const PyCopyEngine& self) { self.engine().disconnect(); })
      .def("next_tensor", [](const PyCopyEngine& self) { return self.engine().next_tensor(); })
      .def("move",
           [](const PyCopyEngine& self, std::uint32_t end, unsigned threads, double seconds) {
             return without_gil(
                 [&, &engine = self.engine()] { return engine.move(end, threads, deadline_in(seconds)); });
           })
      .def("bytes_moved", [](const PyCopyEngine& self) { return self.engine().bytes_moved(); })
      .def("give_up",
           [](const PyCopyEngine& self, const std::string& reason) {
             without_gil([&, &own = self.rendezvous()] { own.give_up(reason); });
           })
      .def("post_samples",
           [](const PyCopyEngine& self, const nb::bytes& samples) {
             self.rendezvous().post_samples(to_string(samples), self.sample_layout());
           })
      .def("wait_for_samples",
           [](const PyCopyEngine& self, double seconds) {
             const auto samples = without_gil([&, &engine = self.engine(), layout = self.sample_layout()] {
               return engine.rendezvous().wait_for_samples(layout, engine.plan().index(),
                                                           deadline_in(seconds));
             });
             return samples ? std::optional(transformed(*samples, to_bytes)) : std::nullopt;
           })
      .def("latest_version", [](const PyCopyEngine& self) { return self.rendezvous().latest_version(); })
      .def("named_version", [](const PyCopyEngine& self) { return self.rendezvous().named_version(); })
      .def("check_external_peers", [](const PyCopyEngine& self) { self.rendezvous().check_external_peers(); })
      .def("laggards", [](const PyCopyEngine& self) { return self.rendezvous().laggards(); });
  module.attr("NO_TENSOR") = transfer::kNoTensor;
}

void bind_sender(nb::module_& module) {
  nb::class_<PySender, PyCopyEngine>(module, "Sender")
      .def(nb::init<const PyPlan&, bool, std::size_t>(), "plan"_a, "deltas"_a, "ring_bytes"_a)
      .def("offer",
           [](const PySender& self, std::uint64_t version, std::uint64_t named,
              std::vector<std::uint32_t> on_devices, const nb::bytes& about) {
             transfer::Sender::Offer offer{.version = version,
                                           .named = named,
                                           .on_devices = std::move(on_devices),
                                           .about_devices = to_string(about)};
             without_gil([&, &end = self.end()] { end.offer(std::move(offer)); });
           })
      .def("has_borrowers", [](const PySender& self) { return self.end().has_borrowers(); })
      .def("receivers_hold_last_push",
           [](const PySender& self) { return self.end().receivers_hold_last_push(); })
      .def("start", &PySender::within<&transfer::Sender::start>, "seconds"_a)
      .def("finish", &PySender::within<&transfer::Sender::finish>, "seconds"_a);
}

void bind_receiver(nb::module_& module) {
  nb::class_<PyReceiver, PyCopyEngine>(module, "Receiver")
      .def(nb::init<const PyPlan&, std::size_t>(), "plan"_a, "ring_bytes"_a)
      .def("wait_for_offers", &PyReceiver::within<&transfer::Receiver::wait_for_offers>, "seconds"_a)
      .def("about_devices",
           [](const PyReceiver& self) { return transformed(self.end().about_devices(), to_bytes); })
      .def(
          "accept",
          [](const PyReceiver& self, std::uint64_t version, bool untouched,
             const std::vector<std::uint32_t>& declined) { self.end().accept(version, untouched, declined); })
      .def("start", &PyReceiver::within<&transfer::Receiver::start>, "seconds"_a)
      .def("reads_in_place", [](const PyReceiver& self) { return self.end().reads_in_place(); })
      .def("hears_upstream", [](const PyReceiver& self) { return self.end().hears_upstream(); })
      .def("finish", [](const PyReceiver& self) { without_gil([&end = self.end()] { end.finish(); }); });
}

void bind_proof(nb::module_& module) {
  using transfer::Checksums;
  using transfer::SpotCheck;
  nb::class_<SpotCheck>(module, "SpotCheck")
      .def("__init__", [](SpotCheck* self, const PyPlan& plan,
                          bool is_source) { new (self) SpotCheck(plan.plan, side_of(is_source)); })
      .def(
          "spots",
          [](const SpotCheck& self) {
            return transformed(self.spots(), [](const SpotCheck::Spot& spot) {
              return std::tuple(spot.tensor, spot.shard, spot.index, spot.slot);
            });
          },
          "Each one's tensor, shard, index and slot.")
      .def("begin", [](SpotCheck& self, const PyCopyEngine& copier) { self.begin(copier.engine().steady()); })
      .def("read", [](SpotCheck& self, std::uint32_t tensor,
                      std::vector<PyArray> shards) { self.read(tensor, to_shards(shards)); })
      .def("put", [](SpotCheck& self, const std::vector<std::size_t>& spots,
                     PyArray elements) { self.put(spots, to_array(elements)); })
      .def("digests", [](const SpotCheck& self) { return to_bytes(self.digests()); })
      .def("bytes_of_a_source", &SpotCheck::bytes_of_a_source)
      .def(
          "compare",
          [](const SpotCheck& self, const std::vector<nb::bytes>& by_source) {
            const auto mismatch = self.compare(transformed(by_source, to_string));
            return mismatch ? std::optional(std::pair(mismatch->tensor, mismatch->source)) : std::nullopt;
          },
          "by_source"_a, "A tensor that differs, and its source.");

  nb::class_<Checksums>(module, "Checksums")
      .def("__init__", [](Checksums* self, const PyPlan& plan,
                          bool is_source) { new (self) Checksums(plan.plan, side_of(is_source)); })
      .def("add",
           [](Checksums& self, std::uint32_t tensor, std::vector<PyArray> shards) {
             without_gil([&, arrays = to_shards(shards)] { self.add(tensor, arrays); });
           })
      .def("sums", &Checksums::sums);

  nb::class_<PyArrays>(module, "Arrays",
                       "Where some arrays lie, for a caller that samples them again and again.")
      .def("__init__",
           [](PyArrays* self, std::vector<PyArray> arrays) { new (self) PyArrays{to_shards(arrays)}; })
      .def("samples", [](const PyArrays& self) { return transformed(self.arrays, memory::sample); });
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_plan(module);
  bind_copy_engine(module);
  bind_sender(module);
  bind_receiver(module);
  bind_proof(module);
}

}  // namespace shoal::bindings
