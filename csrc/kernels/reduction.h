#pragma once

#include <cstddef>
#include <cstdint>

namespace anyshard {

enum class Op : uint8_t { Sum, Avg, Max, Min };

// Reduces `bytes` of each source, in order, into `to`, which may be one of them. Half precision
// is accumulated in float32 and NaN propagates, so that every rank gets the same bits.
using ReduceKernel = void (*)(std::byte* to, const std::byte* const* sources, int64_t count,
                              int64_t bytes);

inline const char* op_name(Op op) {
  switch (op) {
    case Op::Sum:
      return "sum";
    case Op::Avg:
      return "avg";
    case Op::Max:
      return "max";
    case Op::Min:
      return "min";
  }
  return "?";
}

}  // namespace anyshard
