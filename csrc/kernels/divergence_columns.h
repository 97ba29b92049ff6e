// The columns of the tables that kernels/divergence.h takes and gives.
#pragma once

#include <cstdint>

namespace anyshard::divergence {

enum Stat : int64_t { kMax, kSum, kTargetMax, kTargetSum, kGap, kStats };  // NOLINT(*-enum-size)

enum Factor : int64_t {  // NOLINT(*-enum-size)
  kShift,
  kTargetShift,
  kOfExp,
  kOfTargetExp,
  kTargetOffset,
  kFactors
};

}  // namespace anyshard::divergence
