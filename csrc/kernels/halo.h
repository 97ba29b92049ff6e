// Carries out one rank's part of some Copies, on any device.
#pragma once

#include <ATen/core/Tensor.h>

#include "layout/halo.h"

namespace anyshard {

// How many elements these boxes have, in a tensor whose other dimensions are those of `x`.
int64_t size_of_boxes(const Copies& copies, const Copies::Boxes& boxes, const at::Tensor& x);

// What this rank sends, as one vector in the order of `peers`.
at::Tensor pack_boxes(const Copies& copies, const at::Tensor& x, Ints peers);

// The result, from this rank's tensor and from what arrived in the order of `peers`. Where that
// is all of `x` and nothing else, it shares the memory of `x`.
at::Tensor assemble(const Copies& copies, const at::Tensor& x, const at::Tensor& arrived,
                    Ints peers);

}  // namespace anyshard
