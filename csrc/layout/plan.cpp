#include "layout/plan.h"

namespace anyshard {
namespace {

bool has_terms(Route route) { return route == Route::Terms || route == Route::TermsToFirst; }

struct Planner {
  Ints shape;
  Ints mesh;
  const Cuts& from;
  const Cuts& to;
  const std::vector<Route>& routes;

  [[nodiscard]] std::optional<Transfer> transfer(Ints sender, Ints receiver) const {
    Transfer result;
    for (size_t m = 0; m < mesh.size(); ++m) {
      const bool to_first = routes[m] == Route::First || routes[m] == Route::TermsToFirst;
      if (to_first && receiver[m] != 0) return std::nullopt;
      if (has_terms(routes[m])) result.term = (result.term * mesh[m]) + sender[m];
    }
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      const auto& shared = result.dims.emplace_back(
          overlaps(shape[dim], shares_of(from, sender, dim), shares_of(to, receiver, dim)));
      if (shared.empty()) return std::nullopt;
      int64_t length = 0;
      for (const Overlap& overlap : shared) length += overlap.size();
      result.size *= length;
    }
    return result;
  }

  // Visits every rank that `peer` exchanges with: those that differ from it only along mesh
  // dimensions where data moves.
  template <class Visit>
  void for_each_peer(Sizes& peer, Visit& visit, size_t m = 0, int64_t rank = 0) const {
    if (m == mesh.size()) {
      visit(rank);
    } else if (routes[m] == Route::Own || routes[m] == Route::First) {
      for_each_peer(peer, visit, m + 1, (rank * mesh[m]) + peer[m]);
    } else {
      for (peer[m] = 0; peer[m] < mesh[m]; ++peer[m]) {
        for_each_peer(peer, visit, m + 1, (rank * mesh[m]) + peer[m]);
      }
    }
  }
};

}  // namespace

Sizes coordinates_of(int64_t rank, Ints mesh) {
  Sizes coordinates(mesh.size());
  for (auto m = std::ssize(mesh) - 1; m >= 0; rank /= mesh[m--]) coordinates[m] = rank % mesh[m];
  return coordinates;
}

Shares shares_of(const Cuts& cuts, Ints coordinates, int64_t dim) {
  Shares shares;
  for (size_t m = 0; m < cuts.size(); ++m) {
    if (cuts[m] && cuts[m]->dim == dim) shares.push_back({cuts[m]->runs.get(), coordinates[m]});
  }
  return shares;
}

Shape local_shape(Ints shape, const Cuts& cuts, Ints coordinates) {
  Shape result(shape.begin(), shape.end());
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    const Shares shares = shares_of(cuts, coordinates, dim);
    if (!shares.empty()) result[dim] = count_held(shape[dim], shares);
  }
  return result;
}

Plan plan_redistribution(Ints shape, Ints mesh, const Cuts& from, const Cuts& to,
                         const std::vector<Route>& routes, int64_t rank) {
  const Sizes own = coordinates_of(rank, mesh);
  Plan plan{local_shape(shape, from, own), local_shape(shape, to, own), rank};
  for (size_t m = 0; m < mesh.size(); ++m) plan.terms *= has_terms(routes[m]) ? mesh[m] : 1;
  const Planner planner{shape, mesh, from, to, routes};
  Sizes peer = own;
  const auto visit = [&](int64_t peer_rank) {
    const auto add_to = [&](std::vector<Transfer>& list, std::optional<Transfer> transfer) {
      if (transfer) list.emplace_back(std::move(*transfer)).peer = peer_rank;
    };
    add_to(plan.sends, planner.transfer(own, peer));
    add_to(plan.receives, planner.transfer(peer, own));
  };
  planner.for_each_peer(peer, visit);
  return plan;
}

}  // namespace anyshard
