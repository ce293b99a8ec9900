// Reshard plans, and the two ends of a push.
#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "shoal/memory/footprint.h"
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
using PyRemote = std::tuple<int, std::uint32_t, std::string, double>;
using PyPeers =
    std::vector<std::tuple<std::string, std::variant<const PyEndMemory*, PyRemote>, std::uint32_t>>;

struct PyPlan {
  std::shared_ptr<const Reshard> plan;
};

struct PyCopyEngine {
  ProcessLocal<std::shared_ptr<transfer::CopyEngine>> copier;
};

template <class End>
struct PyEnd : PyCopyEngine {
  [[nodiscard]] End& end() const { return static_cast<End&>(*copier.get()); }
};

using PySender = PyEnd<transfer::Sender>;
using PyReceiver = PyEnd<transfer::Receiver>;

layout::Table to_table(PyTable columns) {
  auto& [names, kinds, ties] = columns;
  if (kinds.size() != names.size() || ties.size() != names.size()) throw BadInput("a description is damaged");
  layout::Table table(names.size());
  for (std::size_t row = 0; row < table.size(); ++row)
    table[row] = {.name = std::move(names[row]), .kind = kinds[row], .tie = ties[row]};
  return table;
}

std::vector<layout::Holding> to_holdings(const std::vector<PyHolding>& tuples) {
  std::vector<layout::Holding> holdings;
  for (const auto& [label, table, kinds] : tuples) {
    holdings.push_back({.label = label, .table = table});
    for (const auto& [dtype, item_size, shape, boxes] : kinds) {
      layout::Kind kind{.dtype = dtype, .item_size = item_size, .shape = shape};
      for (const auto& [offset, extent] : boxes) kind.shards.push_back({.offset = offset, .extent = extent});
      holdings.back().kinds.push_back(std::move(kind));
    }
  }
  return holdings;
}

void make_plan(PyPlan* self, std::vector<PyTable> tables, std::string source_name,
               const std::vector<PyHolding>& sources, const std::vector<PyHolding>& targets, bool is_source,
               std::uint32_t index) {
  std::shared_ptr<const Reshard> plan;
  without_gil([&] {
    layout::Holdings holdings{.source_name = std::move(source_name),
                              .sources = to_holdings(sources),
                              .targets = to_holdings(targets)};
    for (PyTable& table : tables) holdings.tables.push_back(to_table(std::move(table)));
    plan = std::make_shared<const Reshard>(
        std::move(holdings), is_source ? Reshard::Side::kSource : Reshard::Side::kTarget, index);
  });
  new (self) PyPlan{std::move(plan)};
}

nb::list list_segments(const PyPlan& self, std::uint32_t source, std::uint32_t target,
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

std::vector<memory::Array> to_arrays(std::vector<PyArray> tuples) {
  std::vector<memory::Array> arrays;
  arrays.reserve(tuples.size());
  for (PyArray& tuple : tuples) arrays.push_back(to_array(std::move(tuple)));
  return arrays;
}

std::vector<transfer::Peer> to_peers(const PyPeers& tuples) {
  std::vector<transfer::Peer> peers;
  for (const auto& [label, way, target] : tuples) {
    transfer::Peer& peer = peers.emplace_back(transfer::Peer{.label = label, .target = target});
    if (const auto* memory = std::get_if<const PyEndMemory*>(&way)) {
      peer.memory = (*memory)->get();
      continue;
    }
    const auto& [socket, host, address, lost_after] = std::get<PyRemote>(way);
    peer.host = host;
    peer.connection = std::make_shared<transfer::Connection>(sys::Fd(socket), address,
                                                             deadline_in(lost_after) - Clock::now());
  }
  return peers;
}

// Runs one of the core's waits for at most that long.
template <class Wait>
bool within(double seconds, const Wait& wait) {
  bool done = false;
  without_gil([&] { done = wait(deadline_in(seconds)); });
  return done;
}

void bind_plan(nb::module_& module) {
  nb::class_<PyPlan>(module, "Plan")
      .def("__init__", &make_plan)
      .def("faults", [](const PyPlan& self) { return self.plan->faults(); })
      .def("own_tensors", [](const PyPlan& self) { return self.plan->own_tensors(); })
      .def("replicas",
           [](const PyPlan& self) {
             nb::list replicas;
             for (const auto& [key, entry, shard] : self.plan->replicas())
               replicas.append(nb::make_tuple(key, entry, shard));
             return replicas;
           })
      .def("compare",
           [](const PyPlan& self, const std::vector<nb::bytes>& samples) {
             std::vector<std::string> texts;
             texts.reserve(samples.size());
             for (const nb::bytes& some : samples) texts.emplace_back(some.c_str(), some.size());
             return self.plan->compare(texts);
           })
      .def("segments", &list_segments);
  module.def("sample_places", &memory::sample_places);
  module.def("sample", [](PyArray array) { return memory::sample(to_array(std::move(array))); });
  module.def("find_overlap",
             [](std::vector<PyArray> arrays) { return memory::find_overlap(to_arrays(std::move(arrays))); });
  module.def("checksum", [](PyArray tuple) {
    const memory::Array array = to_array(std::move(tuple));
    std::uint64_t sum = 0;
    copy_bytes(array.bytes(), [&] { sum = memory::checksum(array); });
    return sum;
  });
  module.def("shared_file", [](std::uint64_t size) {
    const sys::Fd file = sys::memory_file("shoal-shared", size);
    without_gil([&] { sys::reserve(file, 0, size); });
    return sys::check(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0), "keep shared memory");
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

  const auto rendezvous = [](const PyCopyEngine& self) -> transfer::Rendezvous& {
    return self.copier.get()->rendezvous();
  };
  nb::class_<PyCopyEngine>(module, "CopyEngine")
      .def("begin",
           [](const PyCopyEngine& self, const PyEndMemory& own, const PyPeers& senders,
              const PyPeers& receivers, std::uint64_t series, std::uint64_t number, bool spans_hosts) {
             self.copier.get()->begin({own.get(),
                                       to_peers(senders),
                                       to_peers(receivers),
                                       {.series = series, .number = number},
                                       spans_hosts});
           })
      .def("bind",
           [](const PyCopyEngine& self, std::uint32_t tensor, std::vector<PyArray> shards) {
             self.copier.get()->bind(tensor, to_arrays(std::move(shards)));
           })
      .def("next_tensor", [](const PyCopyEngine& self) { return self.copier.get()->next_tensor(); })
      .def("move",
           [](const PyCopyEngine& self, std::uint32_t end, unsigned threads, double seconds) {
             transfer::CopyEngine& copier = *self.copier.get();
             return within(seconds, [&](Time deadline) { return copier.move(end, threads, deadline); });
           })
      .def("bytes_moved", [](const PyCopyEngine& self) { return self.copier.get()->bytes_moved(); })
      .def("give_up",
           [rendezvous](const PyCopyEngine& self, const std::string& reason) {
             without_gil([&, &own = rendezvous(self)] { own.give_up(reason); });
           })
      .def("post_samples",
           [rendezvous](const PyCopyEngine& self, const nb::bytes& samples) {
             rendezvous(self).post_samples({samples.c_str(), samples.size()});
           })
      .def("wait_for_samples",
           [rendezvous](const PyCopyEngine& self, double seconds) -> nb::object {
             std::optional<std::vector<std::string>> samples;
             without_gil(
                 [&, &own = rendezvous(self)] { samples = own.wait_for_samples(deadline_in(seconds)); });
             if (!samples) return nb::none();
             nb::list list;
             for (const std::string& some : *samples) list.append(nb::bytes(some.data(), some.size()));
             return list;
           })
      .def("latest_version",
           [rendezvous](const PyCopyEngine& self) { return rendezvous(self).latest_version(); })
      .def("all_borrow", [rendezvous](const PyCopyEngine& self) { return rendezvous(self).all_borrow(); })
      .def("laggards", [rendezvous](const PyCopyEngine& self) { return rendezvous(self).laggards(); });
  module.attr("NO_TENSOR") = transfer::kNoTensor;
}

void bind_sender(nb::module_& module) {
  nb::class_<PySender, PyCopyEngine>(module, "Sender")
      .def("__init__",
           [](PySender* self, const PyPlan& plan, bool deltas, std::size_t ring_bytes) {
             std::shared_ptr<transfer::CopyEngine> copier =
                 std::make_shared<transfer::Sender>(plan.plan, deltas, ring_bytes);
             new (self) PySender{{.copier = ProcessLocal(std::move(copier))}};
           })
      .def("offer",
           [](const PySender& self, std::uint64_t version, const std::vector<std::uint32_t>& on_devices,
              const nb::bytes& about) {
             std::string text(about.c_str(), about.size());
             without_gil([&, &end = self.end()] { end.offer(version, on_devices, std::move(text)); });
           })
      .def("start",
           [](const PySender& self, double seconds) {
             return within(seconds, [&end = self.end()](Time deadline) { return end.start(deadline); });
           })
      .def("finish", [](const PySender& self, double seconds) {
        return within(seconds, [&end = self.end()](Time deadline) { return end.finish(deadline); });
      });
}

void bind_receiver(nb::module_& module) {
  nb::class_<PyReceiver, PyCopyEngine>(module, "Receiver")
      .def("__init__",
           [](PyReceiver* self, const PyPlan& plan, std::size_t ring_bytes) {
             std::shared_ptr<transfer::CopyEngine> copier =
                 std::make_shared<transfer::Receiver>(plan.plan, ring_bytes);
             new (self) PyReceiver{{.copier = ProcessLocal(std::move(copier))}};
           })
      .def("wait_for_offers",
           [](const PyReceiver& self, double seconds) {
             return within(seconds,
                           [&end = self.end()](Time deadline) { return end.wait_for_offers(deadline); });
           })
      .def("about_devices",
           [](const PyReceiver& self) {
             nb::list notes;
             for (const std::string& note : self.end().about_devices())
               notes.append(nb::bytes(note.data(), note.size()));
             return notes;
           })
      .def("accept", [](const PyReceiver& self, std::uint64_t version, bool untouched,
                        bool borrows) { self.end().accept(version, untouched, borrows); })
      .def("start",
           [](const PyReceiver& self, double seconds) {
             return within(seconds, [&end = self.end()](Time deadline) { return end.start(deadline); });
           })
      .def("reads_in_place", [](const PyReceiver& self) { return self.end().reads_in_place(); })
      .def("finish", [](const PyReceiver& self) { without_gil([&end = self.end()] { end.finish(); }); });
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_plan(module);
  bind_copy_engine(module);
  bind_sender(module);
  bind_receiver(module);
}

}  // namespace shoal::bindings
