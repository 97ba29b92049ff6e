// Past these, a layout's arithmetic would take minutes or all memory. docs/reference/layouts.md
// states them.
#pragma once

#include "layout/errors.h"

namespace anyshard {

constexpr int64_t kMostRanks = int64_t{1} << 20;
constexpr int64_t kMostMeshDims = 32;
constexpr int64_t kMostRuns = 10'000'000;
constexpr int64_t kMostBalancedRanks = 1024;

// For work that lists runs one by one. `count` is a double so that a product cannot overflow.
inline void check_runs(double count) {
  if (count <= kMostRuns) return;
  throw std::invalid_argument(
      text("this needs more than the limit of ", kMostRuns,
           " runs along one dimension, listed one by one. Use longer runs, or repeats that divide "
           "each other"));
}

}  // namespace anyshard
