#include <pybind11/operators.h>

#include "autograd/move.h"
#include "bindings/cuts.h"
#include "kernels/plan.h"
#include "layout/dealing.h"
#include "layout/limits.h"

namespace anyshard::bindings {
namespace {

using Earlier = std::vector<std::shared_ptr<Runs>>;

std::vector<RunsPtr> constant(const Earlier& earlier) { return {earlier.begin(), earlier.end()}; }

std::vector<std::pair<int64_t, int64_t>> sizes_by_peer(const std::vector<Transfer>& transfers) {
  std::vector<std::pair<int64_t, int64_t>> sizes;
  for (const Transfer& transfer : transfers) sizes.emplace_back(transfer.peer, transfer.size);
  return sizes;
}

}  // namespace

void bind_layout(py::module_& module) {
  module.attr("MOST_RANKS") = kMostRanks;
  module.attr("MOST_MESH_DIMS") = kMostMeshDims;
  module.def("check_runs", check_runs);
  py::class_<Runs, std::shared_ptr<Runs>>(module, "Runs")
      .def(py::init([](const Sizes& sizes, int64_t repeat, int64_t ranks) {
        return Runs::deal(sizes, repeat, ranks);
      }))
      .def_property_readonly("repeat", &Runs::repeat)
      .def_property_readonly("ranks", &Runs::ranks)
      .def_property_readonly("period", &Runs::period)
      .def_property_readonly("length", &Runs::length)
      .def_property_readonly("sole_owner", &Runs::sole_owner)
      .def("sizes", &Runs::sizes)
      .def("scaled", &Runs::scaled)
      .def("sliced", &Runs::sliced)
      .def("joined", &Runs::joined)
      .def("around",
           [](const Runs& runs, int64_t index) {
             const auto [owner, begin, end] = runs.around(index);
             return std::tuple(owner, begin, end);
           })
      .def("__hash__", &Runs::hash)
      .def(py::self == py::self);  // NOLINT(misc-redundant-expression)

  module.def("deal", [](int64_t length, int64_t ranks, int64_t repeat, int64_t unit,
                        int64_t split_factor, const Earlier& earlier) {
    return deal(length, {ranks, repeat, unit, split_factor}, constant(earlier));
  });
  module.def("deal_shares", [](int64_t length, const std::vector<double>& shares, int64_t repeat,
                               int64_t unit, const Earlier& earlier) {
    return deal(length, {std::ssize(shares), repeat, unit, 1, shares}, constant(earlier));
  });
  module.def("check_whole_blocks", [](int64_t unit, const Earlier& earlier) {
    check_whole_blocks(unit, constant(earlier));
  });

  py::class_<Obstacle>(module, "Obstacle")
      .def_readonly("boundary", &Obstacle::boundary)
      .def_readonly("new_dim", &Obstacle::new_dim)
      .def_readonly("stride", &Obstacle::stride)
      .def_readonly("unit", &Obstacle::unit)
      .def_readonly("ranks_within", &Obstacle::ranks_within);
  module.def("view_shape", [](const Shape& shape, py::handle requested) {
    return view_shape(shape, integers(requested, "shape"));
  });
  module.def("view_cut", [](const Shape& shape, const Cut& cut, const Shape& new_shape) {
    return view_cut(shape, cut, new_shape);
  });

  module.def("local_shape", [](const Shape& shape, const Cuts& cuts, const Sizes& coordinates) {
    return local_shape(shape, cuts, coordinates);
  });
  module.def("held_stretches", [](const Shape& shape, const Cuts& cuts, const Sizes& coordinates,
                                  int64_t dim) {
    std::vector<std::pair<int64_t, int64_t>> stretches;
    for (const Block& block : held_stretches(shape.at(dim), shares_of(cuts, coordinates, dim))) {
      stretches.emplace_back(block.offset, block.length);
    }
    return stretches;
  });
  module.def("held_hull",
             [](int64_t length, const Cuts& cuts, const Sizes& coordinates, int64_t dim) {
               const Block hull = held_hull(length, shares_of(cuts, coordinates, dim));
               return std::pair(hull.offset, hull.length);
             });
  module.def("held_indices",
             [](int64_t length, const Cuts& cuts, const Sizes& coordinates, int64_t dim) {
               const Untraced untraced;
               return held_indices(length, shares_of(cuts, coordinates, dim));
             });

  py::enum_<Route>(module, "Route")
      .value("OWN", Route::Own)
      .value("ANY", Route::Any)
      .value("TERMS", Route::Terms)
      .value("FIRST", Route::First)
      .value("TERMS_TO_FIRST", Route::TermsToFirst);
  using PlanPtr = std::shared_ptr<Plan>;
  py::class_<Plan, PlanPtr>(module, "Plan")
      .def(py::init([](const Shape& shape, const Shape& mesh, const Cuts& from, const Cuts& to,
                       const std::vector<Route>& routes, int64_t rank,
                       const std::vector<std::pair<int64_t, std::string>>& reductions) {
        Plan plan = plan_redistribution(shape, mesh, from, to, routes, rank);
        for (const auto& [ranks, op] : reductions)
          plan.reductions.push_back({ranks, static_cast<int64_t>(op_named(op))});
        return plan;
      }))
      .def("sends", [](const Plan& plan) { return sizes_by_peer(plan.sends); })
      .def("receives", [](const Plan& plan) { return sizes_by_peer(plan.receives); })
      .def("pack", pack, WithoutGil())
      .def(
          "unpack",
          [](const Plan& plan, const at::Tensor& piece, const at::Tensor& arrived) {
            return unpack(plan, piece, arrived, room_for(plan, piece));
          },
          WithoutGil());

  using GivenMove = std::pair<PlanPtr, GivenNeighbours>;
  module.def("move", [](py::handle piece, const GivenMove& forward,
                        const std::optional<GivenMove>& adjoint) {
    const at::Tensor x = plain_tensor(piece, "an operand");
    const PlannedMove there{forward.first, neighbours_from(forward.second)};
    const PlannedMove back =
        adjoint ? PlannedMove{adjoint->first, neighbours_from(adjoint->second)} : PlannedMove();
    const py::gil_scoped_release without_gil;
    return planned_move(x, there, back);
  });
}

}  // namespace anyshard::bindings
