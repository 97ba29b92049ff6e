// The plan of an all-gather of any shape. Read backwards, it is the plan of a scatter.
#pragma once

#include <string_view>

#include "layout/blocks.h"
#include "layout/shape.h"

namespace anyshard {

// Run i of the whole tensor is `outer` blocks of step(i) elements: the first at offsets[i], then
// one every `interval`. Run i belongs to rank i % ranks.
struct GatherPlan {
  Shape shape;
  int64_t dim = 0;
  Sizes sizes;
  std::vector<int64_t> offsets;
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t interval = 0;

  [[nodiscard]] int64_t step(int64_t run) const { return sizes[run] * inner; }
  [[nodiscard]] Shape piece_shape(int64_t rank, int64_t ranks) const;
  [[nodiscard]] Blocks piece(int64_t rank, int64_t ranks, int64_t item_size) const;
};

// The plan for a tensor like `shape` whose dimension `dim` is made of the runs in `sizes`.
GatherPlan plan_runs(Ints shape, int64_t dim, Sizes sizes);

// The plan that joins one piece a rank along `dim`. A null shape is a rank with no piece, and at
// least one is not null. Throws MismatchError, naming `collective`, where they do not join.
GatherPlan plan_gather(std::span<const Shape* const> shapes, int64_t dim,
                       std::string_view collective);

}  // namespace anyshard
