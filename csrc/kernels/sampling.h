// `multinomial` over classes that are spread among ranks. Each rank draws its own candidates, and
// gives each a wait: an exponential random number divided by a weight. Of several waits, each is
// the shortest with a chance in proportion to its weight, so the shortest over all ranks wins.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// For each row of `weights`: its total (NaN if a weight is negative), then `count` waits, then the
// entries of `classes` that they belong to. Float64 holds all of these exactly.
at::Tensor sample_candidates(const at::Tensor& weights, const at::Tensor& classes, int64_t count,
                             bool replacement);

// Merges the ranks' candidates, which are stacked along the first dimension, into the same form.
at::Tensor merge_candidates(const at::Tensor& stacked, bool replacement);

}  // namespace anyshard
