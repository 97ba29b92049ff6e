// How a remembered reduction, or a view that had to be a copy, learns that it is out of date.
//
// Torch's version is not enough: `.data` has a version of its own, and an inference tensor none. So
// the writes that ShardedTensors make are counted for each storage that something depends on. A
// write through NumPy or `to_local().data` passes no counter at all, so a piece that has been
// handed out is also read.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard::dispatch {

// Version counters that change with each write to the piece's memory that torch or anyshard sees.
std::pair<int64_t, int64_t> state_of(const at::Tensor& piece);

// A checksum of the piece, which shows any other write. It is 0 until the piece has been handed
// out.
uint64_t content_of(const at::Tensor& piece);

void count_write(const at::Tensor& piece);

// Notes that the user has, or is about to get, a plain tensor on the piece's memory.
void hand_out(const at::Tensor& piece);
bool is_handed_out(const at::Tensor& piece);

}  // namespace anyshard::dispatch
