// What the loss's kernels share on every device. loss_rows.h defines the arithmetic.
#pragma once

#include <cstdint>

namespace anyshard {

struct RowOptions {
  int64_t start = 0;   // the global index of this shard's first class
  double softcap = 0;  // 0 for none
  double scale = 1;    // 1 / temperature
  bool entropy = false;
  bool skip_ignored = false;  // nothing is wanted of a row whose indices are all negative
};

// The columns of a row's stats and of its factors. Its picks follow them.
enum Stat : uint8_t { kMax, kSum, kMoment, kWeighted, kWeightSum, kStats };
enum Factor : uint8_t { kShift, kOfExp, kOfExpMoment, kOfWeight, kFactors };

// What the ranks' stats give for each row. LogProbs in autograd/loss_rows.h explains them.
enum Total : uint8_t {
  kPicked,
  kLse,
  kEntropy,
  kWeightedLogs,
  kRowMax,
  kLogSum,
  kAllWeight,
  kTotals
};

}  // namespace anyshard
