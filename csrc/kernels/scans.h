// The arithmetic of cumsum and the other scans along a sharded dimension. Each rank scans its own
// piece, and joins that with the latest value that each other rank had reached before each element.
// All of it is made of ATen's operators, so autograd differentiates it.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace anyshard {

enum class ScanOp : uint8_t { Sum, Prod, Max, Min, LogSumExp };

// The running values. For Max and Min their global indices follow. A product of floats is held as
// mantissas and powers of two, since a rank's own product may overflow where the total does not.
using Scan = std::vector<at::Tensor>;

// Max and Min need the piece's global `indices` along `dim`. A sum of floats is divided by
// `headroom`, so that a rank's own sum cannot overflow where no running total does.
Scan scan_piece(ScanOp op, const at::Tensor& piece, int64_t dim,
                const std::optional<at::Tensor>& indices, int64_t headroom);

// `ends` has each rank's own value at the end of each of its segments, for all segments in order.
// For each rank, `latest` has its last segment before each of this rank's segments, or -1.
// `lengths` are those of this rank's segments.
Scan finish_scan(ScanOp op, const Scan& own, const Scan& ends, int64_t dim,
                 const std::vector<at::Tensor>& latest, const at::Tensor& lengths,
                 int64_t headroom);

// x * 2^exponents, where 0 stays 0 however great the power is.
at::Tensor times_power_of_two(const at::Tensor& x, const at::Tensor& exponents);

}  // namespace anyshard
