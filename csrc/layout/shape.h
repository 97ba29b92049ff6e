// Shapes, and lists of lengths along one dimension.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace anyshard {

using Shape = std::vector<int64_t>;
using Sizes = std::vector<int64_t>;
using Ints = std::span<const int64_t>;

// These four throw std::invalid_argument where the result does not fit in 64 bits.
int64_t add(int64_t a, int64_t b);
int64_t multiply(int64_t a, int64_t b);
int64_t sum(Ints values);
int64_t product(Ints values);

inline int64_t ceil_div(int64_t a, int64_t b) { return (a / b) + (a % b != 0 ? 1 : 0); }
inline int64_t round_up(int64_t bytes, int64_t unit) { return ceil_div(bytes, unit) * unit; }

// Makes a negative dim count from the end. Throws std::out_of_range, worded as torch does.
int64_t wrap_dim(int64_t dim, int64_t ndim);

// The lengths of torch.chunk's pieces, with empty ones at the end: how DTensor cuts.
Sizes chunk_sizes(int64_t length, int64_t ranks);

// The length that `rank` holds when the runs in `sizes` are dealt to the ranks in turn.
int64_t held_length(Ints sizes, int64_t rank, int64_t ranks);

}  // namespace anyshard
