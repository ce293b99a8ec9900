// Python values to blobs and back.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "bindings/collector.h"
#include "bindings/plain_pickler.h"
#include "shoal/memory/fetch.h"
#include "shoal/memory/payload.h"

namespace shoal::bindings {
namespace {

// Looked up once and never released.
nb::handle pickle_loads;
nb::handle buffers_keyword;

// One array's bytes inside a pinned payload, for NumPy and torch to wrap.
struct Buffer {
  std::shared_ptr<Pin> pin;
  std::span<std::byte> bytes;
};

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const std::span bytes = nb::inst_ptr<Buffer>(self)->bytes;
  return PyBuffer_FillInfo(view, self, bytes.data(), static_cast<Py_ssize_t>(bytes.size()), 0, flags);
}

memory::Blob pack(memory::Allocator& allocator, std::span<const std::byte> head,
                  std::span<const memory::Gather> arrays) {
  std::size_t size = head.size();
  for (const memory::Gather& array : arrays) size += array.bytes();
  return copy_bytes(size, [&] { return memory::pack_payload(allocator, head, arrays); });
}

PyBlob pack_pickle(const PyNode& node, const nb::bytes& head, const nb::typed<nb::list, nb::any>& arrays) {
  std::vector<memory::Gather> gathers;
  for (const nb::handle array : arrays) {
    if (nb::isinstance<nb::tuple>(array)) {
      auto gather = nb::cast<PyGather>(array);
      gathers.push_back(to_gather(gather));
    } else {
      gathers.push_back(elements_of(array));
    }
  }
  const std::span bytes(static_cast<const std::byte*>(head.data()), head.size());
  return PyBlob(pack(node.node.get()->allocator(), bytes, gathers));
}

// While this lives, the memory that Python takes for small objects comes with its pages in place. Faulting
// them in one by one takes as long as the rest of reading a pickle. Python's own allocator still does the
// work.
class Prefault : NonCopyable {
 public:
  explicit Prefault(bool is_worth_it) {
    PyObjectArenaAllocator found{};
    PyObject_GetArenaAllocator(&found);
    is_first_ = is_worth_it && found.alloc != &allocate;
    if (!is_first_) return;
    pythons = found;
    found.alloc = &allocate;
    PyObject_SetArenaAllocator(&found);
  }
  ~Prefault() {
    if (is_first_) PyObject_SetArenaAllocator(&pythons);
  }

 private:
  static void* allocate(void* context, std::size_t size) {
    constexpr int kPopulateWrite = 23;  // older headers lack it, and older kernels refuse it harmlessly
    void* arena = pythons.alloc(context, size);
    if (arena != nullptr) ::madvise(arena, size, kPopulateWrite);
    return arena;
  }

  static inline PyObjectArenaAllocator pythons{};
  bool is_first_;
};

void wait_for(const memory::Fetch& fetch) {
  wait_aloud([&](Time until) { return fetch.wait(until); }, "a value from another host");
}

nb::bytearray copy_out(std::span<const std::byte> bytes) {
  auto copy =
      nb::steal<nb::bytearray>(PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bytes.size())));
  if (!copy) throw nb::python_error();
  char* place = PyByteArray_AS_STRING(copy.ptr());
  if (!bytes.empty()) copy_bytes(bytes.size(), [&] { std::memcpy(place, bytes.data(), bytes.size()); });
  return copy;
}

bool is_large(std::span<std::byte> array) { return array.size() >= limits::kSmallestView; }

std::shared_ptr<Pin> pin_if_worth_it(const memory::Blob& blob, const memory::Payload& payload,
                                     bool sole_reader) {
  const bool is_worth_it =
      blob.lease() && !blob.lease()->scarce() && std::ranges::any_of(payload.arrays, is_large);
  return is_worth_it && Pin::has_room() ? std::make_shared<Pin>(blob, sole_reader) : nullptr;
}

nb::typed<nb::list, nb::any> buffers_of(const memory::View& view, const memory::Payload& payload,
                                        const std::shared_ptr<Pin>& pin) {
  nb::list buffers;
  for (const std::span<std::byte> array : payload.arrays) {
    if (pin && is_large(array)) {
      const auto offset = static_cast<std::size_t>(array.data() - view.bytes.data());
      buffers.append(Buffer{.pin = pin, .bytes = pin->bytes().subspan(offset, array.size())});
    } else {
      buffers.append(copy_out(array));
    }
  }
  return buffers;
}

memory::Extent extent_in(const memory::View& view, std::span<std::byte> part) {
  return {.offset = static_cast<std::uint64_t>(part.data() - view.bytes.data()), .size = part.size()};
}

// An outline is a payload's table, its pickle, and its arrays of at most `largest` bytes.
void fetch_outlines(std::vector<const PyBlob*> blobs, std::size_t largest) {
  std::erase_if(blobs, [](const PyBlob* blob) { return blob->get().is_here(); });
  for (const PyBlob* blob : blobs) wait_for(memory::Fetch::start_of(blob->get()));
  const auto fetch_of_each = [&blobs](const auto& ranges_in) {
    const auto fetch = [&](const PyBlob* blob) {
      return memory::Fetch(blob->get(), ranges_in(blob->get().view()));
    };
    for (const memory::Fetch& one : transformed(blobs, fetch)) wait_for(one);
  };
  fetch_of_each(
      [](const memory::View& view) { return memory::Ranges{{.size = memory::table_bytes(view.bytes)}}; });
  fetch_of_each([largest](const memory::View& view) {
    const memory::Payload payload = memory::parse_payload(view.bytes);
    memory::Ranges ranges{extent_in(view, payload.head)};
    for (const std::span<std::byte> array : payload.arrays) {
      if (array.size() <= largest) ranges.push_back(extent_in(view, array));
    }
    return ranges;
  });
}

std::pair<nb::bytearray, std::vector<std::optional<nb::bytearray>>> outline(const PyBlob& self,
                                                                            std::size_t largest) {
  const memory::View view = self.get().view();
  const memory::Payload payload = memory::parse_payload(view.bytes);
  return {copy_out(payload.head), transformed(payload.arrays, [largest](std::span<std::byte> array) {
            return array.size() <= largest ? std::optional(copy_out(array)) : std::nullopt;
          })};
}

using Unfetched = std::tuple<nb::bytearray, nb::typed<nb::list, nb::any>, std::vector<std::uint64_t>>;

std::optional<Unfetched> open_unfetched(const PyBlob& self) {
  const memory::Blob& blob = self.get();
  if (blob.is_here()) return std::nullopt;
  fetch_outlines({&self}, limits::kSmallestView - 1);
  if (blob.size() <= limits::kFetchBlock || blob.lease()->scarce() || !Pin::has_room()) return std::nullopt;
  const memory::View view = blob.view();
  const memory::Payload payload = memory::parse_payload(view.bytes);
  const auto offset_of = [&view](std::span<std::byte> array) { return extent_in(view, array).offset; };
  return Unfetched(copy_out(payload.head), buffers_of(view, payload, std::make_shared<Pin>(blob, false)),
                   transformed(payload.arrays, offset_of));
}

using PyRanges = std::vector<std::pair<std::uint64_t, std::uint64_t>>;

void fetch(const std::vector<std::pair<const PyBlob*, PyRanges>>& wanted) {
  std::vector<memory::Fetch> fetches;
  fetches.reserve(wanted.size());
  for (const auto& [blob, parts] : wanted)
    fetches.emplace_back(blob->get(), transformed(parts, kFromTuple<memory::Extent>));
  for (const memory::Fetch& one : fetches) wait_for(one);
}

}  // namespace

std::optional<memory::Blob> dump_plain(memory::Allocator& allocator, nb::handle value) {
  if (value.is_none()) return memory::Blob();
  PlainPickler pickler;
  if (!pickler.dump(value)) return std::nullopt;
  return pack(allocator, pickler.head(), pickler.arrays());
}

Any load(const memory::Blob& blob, bool sole_reader) {
  if (blob.empty()) return nb::none();
  if (!blob.is_here()) wait_for(memory::Fetch(blob));
  const memory::View view = blob.view();
  const memory::Payload payload = memory::parse_payload(view.bytes);
  const auto head =
      nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(payload.head.data()),
                                        static_cast<Py_ssize_t>(payload.head.size()), PyBUF_READ));
  if (!head) throw nb::python_error();
  const CollectorPause pause(payload.head.size() > limits::kManyObjectsBytes);
  const Prefault prefault(payload.head.size() > limits::kMiB);
  nb::object buffers = nb::none();
  if (!payload.arrays.empty())
    buffers = buffers_of(view, payload, pin_if_worth_it(blob, payload, sole_reader));
  const std::array arguments{head.ptr(), buffers.ptr()};
  auto value = nb::steal(or_sleep_at_exit(
      [&] { return PyObject_Vectorcall(pickle_loads.ptr(), arguments.data(), 1, buffers_keyword.ptr()); }));
  if (!value) throw nb::python_error();
  return value;
}

void bind_payloads(nb::module_& module) {
  bind_collector(module);
  const nb::module_ pickle = nb::module_::import_("_pickle");
  pickle_loads = nb::getattr(pickle, "loads").release();
  buffers_keyword = nb::make_tuple(nb::steal(PyUnicode_InternFromString("buffers"))).release();

  static const std::array slots{
      PyType_Slot{.slot = Py_bf_getbuffer, .pfunc = reinterpret_cast<void*>(&export_buffer)}, PyType_Slot{}};
  const nb::class_<Buffer> buffer(module, "Buffer", nb::type_slots(slots.data()));

  using Watch = std::weak_ptr<const memory::Lease>;
  nb::class_<Watch>(module, "BlobWatch").def("is_over", [](const Watch& self) { return self.expired(); });
  module.attr("INLINE_BYTES") = limits::kInlineBytes;

  nb::class_<PyBlob>(module, "Blob")
      .def("watch", [](const PyBlob& self) { return Watch(self.get().lease()); })
      .def("open_unfetched", &open_unfetched,
           "Its pickle, its arrays and their offsets, if worth it. Read no array before fetch().")
      .def("outline", &outline, "largest"_a,
           "Its pickle and its arrays, with None for each larger one. See fetch_outlines().")
      .def_prop_ro("is_here", [](const PyBlob& self) { return self.get().is_here(); })
      .def("__len__", [](const PyBlob& self) { return self.get().size(); })
      .def(
          "load", [](const PyBlob& self, bool sole_reader) { return load(self.get(), sole_reader); },
          "sole_reader"_a = false);

  module.def(
      "dump_plain",
      [](const PyNode& node, nb::handle value) {
        return std::optional<PyBlob>(dump_plain(node.node.get()->allocator(), value));
      },
      "node"_a, "value"_a.none());
  module.def("pack", &pack_pickle, "Each array is a Gather, or a NumPy array that has a plain_dtype().");
  module.def("plain_dtype", &plain_dtype, "value"_a.none());
  module.def("fetch", &fetch, "Brings these parts, each an offset and a size, to this host.");
  module.def("fetch_outlines", &fetch_outlines, "blobs"_a, "largest"_a);
  module.def("address_of", [](nb::handle contiguous) {
    Py_buffer view{};
    if (PyObject_GetBuffer(contiguous.ptr(), &view, PyBUF_SIMPLE) < 0) throw nb::python_error();
    const auto address = reinterpret_cast<std::uintptr_t>(view.buf);
    PyBuffer_Release(&view);
    return address;
  });
}

}  // namespace shoal::bindings
