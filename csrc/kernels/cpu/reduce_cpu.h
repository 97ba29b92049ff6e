// Reductions over the ranks' chunks.
#pragma once

#include <algorithm>

#include "kernels/cpu/lanes.h"
#include "kernels/reduction.h"

namespace anyshard::cpu::CPU_CAPABILITY {

template <class T, Op op>
void reduce_floats(std::byte* to, const std::byte* const* sources, int64_t count, int64_t bytes) {
  using L = Lanes<T>;
  const int64_t length = bytes / static_cast<int64_t>(sizeof(T));
  const auto source = [&](int64_t s) { return reinterpret_cast<const T*>(sources[s]); };
  const auto fold = [&](auto load) {
    typename L::Pair result = load(0);
    for (int64_t s = 1; s < count; ++s) {
      const typename L::Pair next = load(s);
      for (int h = 0; h < 2; ++h) {
        if constexpr (op == Op::Max) {
          result[h] = at::vec::maximum(result[h], next[h]);
        } else if constexpr (op == Op::Min) {
          result[h] = at::vec::minimum(result[h], next[h]);
        } else if constexpr (op == Op::Product) {
          result[h] = result[h] * next[h];
        } else {
          result[h] = result[h] + next[h];
        }
      }
    }
    if constexpr (op == Op::Avg) {
      for (auto& half : result) half = half / typename L::Vec(static_cast<L::Wide>(count));
    }
    return result;
  };
  auto* out = reinterpret_cast<T*>(to);
  int64_t i = 0;
  for (; i + L::kStep <= length; i += L::kStep) {
    L::store(out + i, fold([&](int64_t s) { return L::load(source(s) + i); }));
  }
  if (const int64_t rest = length - i; rest > 0) {
    L::store(out + i, fold([&](int64_t s) { return L::load(source(s) + i, rest, T(0)); }), rest);
  }
}

// Sums and products are taken on unsigned types, where they wrap as torch's do and overflow is
// defined.
template <class T, Op op>
void reduce_integers(std::byte* to, const std::byte* const* sources, int64_t count, int64_t bytes) {
  std::array<T, 512 / sizeof(T)> tile;  // NOLINT(*-member-init)
  for (int64_t done = 0; done < bytes; done += static_cast<int64_t>(sizeof(tile))) {
    const size_t length = std::min<size_t>(sizeof(tile), bytes - done);
    std::memcpy(tile.data(), sources[0] + done, length);
    for (int64_t s = 1; s < count; ++s) {
      const auto* next = reinterpret_cast<const T*>(sources[s] + done);
      for (size_t i = 0; i < length / sizeof(T); ++i) {
        if constexpr (op == Op::Max) {
          tile[i] = std::max(tile[i], next[i]);
        } else if constexpr (op == Op::Min) {
          tile[i] = std::min(tile[i], next[i]);
        } else if constexpr (op == Op::Product) {
          tile[i] = static_cast<T>(1U * tile[i] * next[i]);  // 1U, or a short would become an int
        } else if constexpr (op == Op::And) {
          tile[i] &= next[i];
        } else if constexpr (op == Op::Or) {
          tile[i] |= next[i];
        } else if constexpr (op == Op::Xor) {
          tile[i] ^= next[i];
        } else {
          tile[i] = static_cast<T>(tile[i] + next[i]);
        }
      }
    }
    std::memcpy(to + done, tile.data(), length);
  }
}

template <class T>
ReduceKernel float_kernel(Op op) {
  constexpr std::array<ReduceKernel, 8> kernels{
      reduce_floats<T, Op::Sum>, reduce_floats<T, Op::Avg>, reduce_floats<T, Op::Max>,
      reduce_floats<T, Op::Min>, reduce_floats<T, Op::Product>};
  return kernels.at(static_cast<size_t>(op));
}

template <class T>
ReduceKernel complex_kernel(Op op) {
  return op == Op::Sum || op == Op::Avg ? float_kernel<T>(op) : nullptr;
}

template <class T>
ReduceKernel integer_kernel(Op op) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr std::array<ReduceKernel, 8> kernels{reduce_integers<Unsigned, Op::Sum>,
                                                nullptr,
                                                reduce_integers<T, Op::Max>,
                                                reduce_integers<T, Op::Min>,
                                                reduce_integers<Unsigned, Op::Product>,
                                                reduce_integers<uint8_t, Op::And>,
                                                reduce_integers<uint8_t, Op::Or>,
                                                reduce_integers<uint8_t, Op::Xor>};
  return kernels.at(static_cast<size_t>(op));
}

inline ReduceKernel reduce_kernel(c10::ScalarType dtype, Op op) {
  using enum c10::ScalarType;
  switch (dtype) {
      // clang-format off
    case Float: return float_kernel<float>(op);
    case Double: return float_kernel<double>(op);
    case Half: return float_kernel<c10::Half>(op);
    case BFloat16: return float_kernel<c10::BFloat16>(op);
    case ComplexHalf: return complex_kernel<c10::Half>(op);
    case ComplexFloat: return complex_kernel<float>(op);
    case ComplexDouble: return complex_kernel<double>(op);
    case Bool: return integer_kernel<uint8_t>(op == Op::Sum ? Op::Max : op);  // True + True is True
    case Byte: return integer_kernel<uint8_t>(op);
    case Char: return integer_kernel<int8_t>(op);
    case Short: return integer_kernel<int16_t>(op);
    case Int: return integer_kernel<int32_t>(op);
    case Long: return integer_kernel<int64_t>(op);
    case UInt16: return integer_kernel<uint16_t>(op);
    case UInt32: return integer_kernel<uint32_t>(op);
    case UInt64: return integer_kernel<uint64_t>(op);
    default: return nullptr;
      // clang-format on
  }
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
