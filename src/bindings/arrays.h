// Arrays and runs cross from Python as tuples.
#pragma once

#include "bindings/bindings.h"
#include "shoal/memory/copy.h"

namespace shoal::bindings {

using PyRuns = std::vector<std::tuple<std::size_t, std::size_t, std::size_t>>;
// Address, element size, shape, and strides in bytes. Python keeps the array alive during the call.
using PyArray =
    std::tuple<std::uintptr_t, std::size_t, std::vector<std::size_t>, std::vector<std::ptrdiff_t>>;
// With no runs, the one array whole.
using PyGather = std::pair<std::vector<PyArray>, std::optional<PyRuns>>;

// These take the vectors out of their arguments.
memory::Array to_array(PyArray& array);
memory::Gather to_gather(PyGather& gather);

}  // namespace shoal::bindings
