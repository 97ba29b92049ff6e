// Which inputs each output of an adaptive pool reads, along one dimension.
#pragma once

#include <vector>

#include "layout/shape.h"

namespace anyshard {

// A sparse matrix, sorted by output and then by input.
struct PoolStage {
  Sizes outputs;
  Sizes inputs;
  std::vector<double> weights;
  Sizes centres;  // for each output, the input whose owner computes it
};

// `segments` has the lengths of the stretches of the input that have one owner. Wide windows would
// need wide halos, so they take two stages: each segment reduces its own part of each window, and
// then those parts meet.
std::vector<PoolStage> adaptive_pool_stages(int64_t length, int64_t outputs, const Sizes& segments);

}  // namespace anyshard
