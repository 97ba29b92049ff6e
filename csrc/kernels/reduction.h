#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyshard {

// Those after Min come only from torch.distributed, and have only the CPU's kernels.
enum class Op : uint8_t { Sum, Avg, Max, Min, Product, And, Or, Xor };

// Reduces `bytes` of each source, in order, into `to`, which may be one of them. Half precision
// is accumulated in float32 and NaN propagates, so that every rank gets the same bits.
using ReduceKernel = void (*)(std::byte* to, const std::byte* const* sources, int64_t count,
                              int64_t bytes);

inline const char* op_name(Op op) {
  constexpr std::array names{"sum", "avg", "max", "min", "product", "band", "bor", "bxor"};
  return names.at(static_cast<size_t>(op));
}

}  // namespace anyshard
