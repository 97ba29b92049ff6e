// Resolves a placement that gives no sizes to runs.
#pragma once

#include "layout/runs.h"

namespace anyshard {

struct Dealing {
  int64_t ranks = 1;
  int64_t repeat = 1;  // each of this many equal parts of the dimension is dealt by itself
  int64_t unit = 0;    // deals blocks of this length evenly; 0 cuts as torch.chunk does
  // DTensor's _StridedShard: first chunks a piece this many ways, then deals each chunk.
  int64_t split_factor = 1;
  std::vector<double> shares{};  // a weight for each rank, not all zero; or none, for equal ones
};

// `earlier` are the cuts of this dimension by earlier mesh dimensions. Each piece that they leave
// is dealt by itself, as DTensor nests. Throws std::invalid_argument, with the numbers.
Runs deal(int64_t length, const Dealing& how, std::span<const RunsPtr> earlier);

// Throws std::invalid_argument where one of `earlier` has a boundary inside a block of `unit`.
void check_whole_blocks(int64_t unit, std::span<const RunsPtr> earlier);

}  // namespace anyshard
