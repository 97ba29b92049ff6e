// Deals a sequence so that the ranks get about equal numbers of tokens, and of pairs to attend.
#pragma once

#include "layout/visibility.h"

namespace anyshard {

// Runs end at multiples of `unit`, or with the sequence. Throws std::invalid_argument past
// kMostBalancedRanks.
Runs balance(const Visibility& visibility, int64_t ranks, int64_t unit);

}  // namespace anyshard
