// Checks of index tensors, and their conversion to positions in a piece.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// A checksum of a tensor's values, on any device. A broadcast dimension is read once.
uint64_t checksum_of(at::Tensor tensor, uint64_t seed);

// Each index is in [0, length) or is `ignored`. Otherwise the error reads "<what> 9 is out of
// bounds for <range> of <length>". Unless the host `may_wait`, the device fails when it gets there.
void check_range(const at::Tensor& index, int64_t length, std::optional<int64_t> ignored,
                 std::string_view what, std::string_view range, bool may_wait);

// Where each global index lies in a piece that holds the `stretches` (a row of starts and a row of
// lengths) of every `period` indices. One that another rank holds gives `held`, the piece's length.
// A negative one stays as it is.
at::Tensor local_indices(const at::Tensor& index, const at::Tensor& stretches, int64_t period,
                         int64_t held);

}  // namespace anyshard
