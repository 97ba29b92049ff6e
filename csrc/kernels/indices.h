// What is checked of indices that all ranks are to share.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Of a tensor's values, on any device. A dimension that is broadcast counts once.
uint64_t checksum_of(at::Tensor tensor, uint64_t seed);

// Each index is in [0, length) or is `ignored`. Otherwise the error reads "<what> 9 is out of
// bounds for <range> of <length>". Unless the host `may_wait`, the device fails when it gets there.
void check_range(const at::Tensor& index, int64_t length, std::optional<int64_t> ignored,
                 std::string_view what, std::string_view range, bool may_wait);

}  // namespace anyshard
