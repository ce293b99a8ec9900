// Row plans, and joining rows of arrays.
#include "shoal/layout/rows.h"

#include "bindings/arrays.h"
#include "shoal/base/error.h"
#include "shoal/layout/packs.h"

namespace shoal::bindings {
namespace {

using PyShare = std::pair<PyRuns, std::size_t>;

layout::Runs to_runs(const PyRuns& tuples) { return transformed(tuples, kFromTuple<layout::Run>); }

PyRuns to_tuples(const layout::Runs& runs) {
  return transformed(runs,
                     [](const layout::Run& run) { return std::tuple(run.piece, run.start, run.count); });
}

std::vector<PyShare> cut(std::size_t rows, std::size_t groups, layout::Uneven uneven, std::size_t together,
                         std::optional<std::vector<double>> cost) {
  return transformed(
      layout::cut(rows, groups, {.uneven = uneven, .together = together, .cost = std::move(cost)}),
      [](const layout::Share& share) { return PyShare(to_tuples(share.runs), share.padding); });
}

PyRuns join(const std::vector<PyShare>& shares, const std::vector<std::size_t>& yielded) {
  const auto to_share = [](const PyShare& share) {
    return layout::Share{to_runs(share.first), share.second};
  };
  return to_tuples(layout::join(transformed(shares, to_share), yielded));
}

auto plan_packs(const std::vector<std::size_t>& prompts,
                const std::vector<std::vector<std::size_t>>& completions, std::size_t budget) {
  return transformed(layout::pack(prompts, completions, budget), [](const layout::Pack& one) {
    return transformed(one, [](const layout::Completion& at) { return std::pair(at.group, at.member); });
  });
}

void gather(PyArray to, PyGather from) {
  const memory::Array target = to_array(to);
  const memory::Gather source = to_gather(from);
  invariant(target.bytes() == source.bytes(), "gathered rows fill their target");
  copy_bytes(source.bytes(), [&] { source.write(target.data); });
}

}  // namespace

memory::Array to_array(PyArray& array) {
  auto& [address, item_size, shape, strides] = array;
  invariant(shape.size() == strides.size(), "an array has a stride for each axis");
  return {.data = reinterpret_cast<std::byte*>(address),  // NOLINT(performance-no-int-to-ptr)
          .item_size = item_size,
          .shape = std::move(shape),
          .strides = std::move(strides)};
}

memory::Gather to_gather(PyGather& gather) {
  if (!gather.second) return memory::Gather(to_array(gather.first.at(0)));
  return {transformed(gather.first, to_array), to_runs(*gather.second)};
}

void bind_rows(nb::module_& module) {
  nb::enum_<layout::Uneven>(module, "Uneven")
      .value("allow", layout::Uneven::kAllow)
      .value("pad", layout::Uneven::kPad)
      .value("error", layout::Uneven::kError);
  module.def("cut", &cut, "rows"_a, "groups"_a, "uneven"_a, "together"_a, "cost"_a.none());
  module.def("join", &join);
  module.def("select", [](const PyRuns& column, const PyRuns& wanted) {
    return to_tuples(layout::select(to_runs(column), to_runs(wanted)));
  });
  module.def("plan_packs", &plan_packs, "prompts"_a, "completions"_a, "budget"_a);
  module.def("gather", &gather);
}

}  // namespace shoal::bindings
