// The copies that turn one layout of a tensor into another on the same mesh.
#pragma once

#include "layout/holding.h"
#include "layout/view.h"

namespace anyshard {

// For each mesh dimension, its cut, or none where the tensor is whole along it.
using Cuts = std::vector<std::optional<Cut>>;

Sizes coordinates_of(int64_t rank, Ints mesh);
Shares shares_of(const Cuts& cuts, Ints coordinates, int64_t dim);
Shape local_shape(Ints shape, const Cuts& cuts, Ints coordinates);

// Whom a rank takes from, along one mesh dimension.
enum class Route : uint8_t {
  Own,    // only from its own coordinate: the source is whole there, or the rest is not wanted
  Any,    // from whichever coordinate holds what it lacks
  Terms,  // from every coordinate, and keeps each apart, to be reduced
  First,  // as Own, but only the first coordinate takes anything
  TermsToFirst,
};

// What one rank sends another: along each tensor dimension, the indices that both hold.
struct Transfer {
  int64_t peer = 0;
  int64_t term = 0;  // which of the terms to be reduced the sender holds
  std::vector<std::vector<Overlap>> dims;
  int64_t size = 1;
};

// One rank's part. Its transfer to itself is in both lists, and no transfer is empty.
struct Plan {
  // The terms from this many ranks are reduced by `op`, an Op of kernels/reduction.h.
  struct Reduction {
    int64_t ranks = 1;
    int64_t op = 0;
  };

  Shape from_shape;
  Shape to_shape;
  int64_t rank = 0;
  int64_t terms = 1;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::vector<Reduction> reductions = {};  // one for each mesh dimension that brings terms
};

Plan plan_redistribution(Ints shape, Ints mesh, const Cuts& from, const Cuts& to,
                         const std::vector<Route>& routes, int64_t rank);

}  // namespace anyshard
