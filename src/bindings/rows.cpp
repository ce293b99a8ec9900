// Row plans, and joining rows of arrays.
#include "shoal/layout/rows.h"

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "shoal/base/error.h"

namespace shoal::bindings {
namespace {

using PyShare = std::pair<PyRuns, std::size_t>;

layout::Runs to_runs(const PyRuns& tuples) {
  layout::Runs runs;
  runs.reserve(tuples.size());
  for (const auto& [piece, start, count] : tuples)
    runs.push_back({.piece = piece, .start = start, .count = count});
  return runs;
}

PyRuns to_tuples(const layout::Runs& runs) {
  PyRuns tuples;
  tuples.reserve(runs.size());
  for (const layout::Run& run : runs) tuples.emplace_back(run.piece, run.start, run.count);
  return tuples;
}

std::vector<PyShare> cut(std::size_t rows, std::size_t groups, layout::Uneven uneven, std::size_t together,
                         std::optional<std::vector<double>> cost) {
  std::vector<PyShare> shares;
  for (const auto& share :
       layout::cut(rows, groups, {.uneven = uneven, .together = together, .cost = std::move(cost)})) {
    shares.emplace_back(to_tuples(share.runs), share.padding);
  }
  return shares;
}

PyRuns join(const std::vector<PyShare>& tuples, const std::vector<std::size_t>& yielded) {
  std::vector<layout::Share> shares;
  shares.reserve(tuples.size());
  for (const auto& [runs, padding] : tuples) shares.push_back({.runs = to_runs(runs), .padding = padding});
  return to_tuples(layout::join(shares, yielded));
}

void gather(PyArray to, PyGather from) {
  const memory::Array target = to_array(std::move(to));
  const memory::Gather source = to_gather(std::move(from));
  invariant(target.bytes() == source.bytes(), "gathered rows fill their target");
  copy_bytes(source.bytes(), [&] { source.write(target.data); });
}

}  // namespace

memory::Array to_array(PyArray array) {
  auto& [address, item_size, shape, strides] = array;
  invariant(shape.size() == strides.size(), "an array has a stride for each axis");
  return {.data = reinterpret_cast<std::byte*>(address),  // NOLINT(performance-no-int-to-ptr)
          .item_size = item_size,
          .shape = std::move(shape),
          .strides = std::move(strides)};
}

memory::Gather to_gather(PyGather gather) {
  if (!gather.second) return memory::Gather(to_array(std::move(gather.first.at(0))));
  std::vector<memory::Array> pieces;
  pieces.reserve(gather.first.size());
  for (PyArray& piece : gather.first) pieces.push_back(to_array(std::move(piece)));
  return {std::move(pieces), to_runs(*gather.second)};
}

void bind_rows(nb::module_& module) {
  nb::enum_<layout::Uneven>(module, "Uneven")
      .value("allow", layout::Uneven::kAllow)
      .value("pad", layout::Uneven::kPad)
      .value("error", layout::Uneven::kError);
  module.def("cut", &cut, nb::arg("rows"), nb::arg("groups"), nb::arg("uneven"), nb::arg("together"),
             nb::arg("cost").none());
  module.def("join", &join);
  module.def("select", [](const PyRuns& column, const PyRuns& wanted) {
    return to_tuples(layout::select(to_runs(column), to_runs(wanted)));
  });
  module.def("gather", &gather);
}

}  // namespace shoal::bindings
