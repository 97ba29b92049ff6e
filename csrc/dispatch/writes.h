// How a remembered reduction, or a view that had to be a copy, learns that it is out of date.
//
// Torch's version is not enough: `.data` has a version of its own, and an inference tensor none. So
// the writes that ShardedTensors make are counted for each storage that something depends on.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard::dispatch {

// It changes with each write to the piece's memory, and on all ranks alike.
std::pair<int64_t, int64_t> state_of(const at::Tensor& piece);

void count_write(const at::Tensor& piece);

}  // namespace anyshard::dispatch
