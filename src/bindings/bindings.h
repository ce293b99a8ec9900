// scripts/stub.py writes python/shoal/_core.pyi from these files, so their types are what mypy checks.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/fork.h"
#include "bindings/gil.h"
#include "shoal/base/ranges.h"
#include "shoal/rpc/node.h"
#include "shoal/sys/link_key.h"

namespace shoal::bindings {

namespace nb = nanobind;
using nb::literals::operator""_a;

// An object that is made by hand, and has this type in the stub.
template <class T>
using Typed = nb::typed<nb::object, T>;
using Any = Typed<nb::any>;

nb::object python_type_of(const std::runtime_error& error);

void bind_rows(nb::module_& module);
void bind_payloads(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_driver(nb::module_& module);
void bind_worker(nb::module_& module);
void bind_fork(nb::module_& module);
void bind_signals(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_links(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_diagnosis(nb::module_& module);

using PyBlob = ProcessLocal<memory::Blob>;

struct PyNode {
  explicit PyNode(std::shared_ptr<rpc::Node> made) : node(std::move(made)) {}

  ProcessLocal<std::shared_ptr<rpc::Node>> node;
};

// The node comes first, so that it is destroyed last.
template <class T>
struct OnNode {
  std::shared_ptr<rpc::Node> node;
  std::shared_ptr<T> object;

  [[nodiscard]] rpc::Caller& caller() const { return node->caller(); }
};

using PyCall = ProcessLocal<OnNode<rpc::Call>>;
using PyReport = ProcessLocal<OnNode<rpc::Report>>;

std::optional<PyReport> to_failure(std::shared_ptr<rpc::Node> node, std::shared_ptr<rpc::Report> report);
// Exceptions' text may hold anything.
nb::str to_text(std::string_view bytes);
inline nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline PyBlob to_blob(memory::Blob blob) { return PyBlob(std::move(blob)); }

// What Connection.detach() gives.
using PySocket = std::tuple<int, nb::bytes, bool>;
sys::Socket to_socket(const PySocket& detached);

// The aggregate that has a tuple's items as its fields.
template <class T>
constexpr auto kFromTuple =
    [](const auto& tuple) { return std::apply([](const auto&... items) { return T{items...}; }, tuple); };

// A plain value is made of built-in types and NumPy arrays, so pickling it needs none of Shoal's Python.
std::optional<memory::Blob> dump_plain(memory::Allocator& allocator, nb::handle value);

// Arrays in the value are the reader's to write. With `sole_reader` they may be the blob's own bytes.
Any load(const memory::Blob& blob, bool sole_reader);

}  // namespace shoal::bindings
