// Views of a sharded tensor. Mesh dimensions are independent, so this handles one at a time.
#pragma once

#include <variant>

#include "layout/runs.h"

namespace anyshard {

// One mesh dimension's cut of a tensor.
struct Cut {
  int64_t dim = 0;
  RunsPtr runs;
};

// Why no cut describes a view: `boundary`, an index of the old dimension, falls inside one index
// of `new_dim`, which spans `stride` elements.
struct Obstacle {
  int64_t boundary = 0;
  int64_t new_dim = 0;
  int64_t stride = 0;
  int64_t unit = 0;          // that would keep those indices whole; 0 if none does
  int64_t ranks_within = 0;  // where runs cut each such index evenly, among how many ranks
};

// `requested` with its -1 filled in. Throws std::runtime_error where Tensor.view would.
Shape view_shape(Ints shape, Ints requested);

// Label each element with its owner and reshape the labels: the view is legal exactly when they
// vary along at most one new dimension. `new_shape` has a dimension and as many elements.
std::variant<Cut, Obstacle> view_cut(Ints shape, const Cut& cut, Ints new_shape);

}  // namespace anyshard
