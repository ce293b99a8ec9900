// python/shoal/_core.pyi describes what these files expose.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "bindings/fork.h"
#include "shoal/memory/allocator.h"
#include "shoal/rpc/node.h"

namespace shoal::bindings {

namespace nb = nanobind;

nb::object python_type_of(const std::runtime_error& error);

void bind_rows(nb::module_& module);
void bind_payloads(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_driver(nb::module_& module);
void bind_worker(nb::module_& module);
void bind_fork(nb::module_& module);
void bind_signals(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_diagnosis(nb::module_& module);

using PyBlob = ProcessLocal<memory::Blob>;

struct PyNode {
  ProcessLocal<std::shared_ptr<rpc::Node>> node;
};

nb::object to_failure(std::shared_ptr<rpc::Node> node, std::shared_ptr<rpc::Report> report);
// Exceptions' text may hold anything.
nb::str to_text(std::string_view bytes);

// A plain value is made of built-in types alone, so pickling it needs none of Shoal's Python.
bool is_plain(nb::handle value);
std::optional<memory::Blob> dump_plain(memory::Allocator& allocator, nb::handle value);

// Arrays in the value are the reader's to write. With `sole_reader` they may be the blob's own bytes.
nb::object load(const memory::Blob& blob, bool sole_reader);

nb::list to_list(const rpc::Blobs& blobs);

}  // namespace shoal::bindings
