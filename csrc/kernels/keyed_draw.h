// One element of keyed_draws, on any device.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace anyshard {

// The generator is SplitMix64, whose n-th number can be computed without those before it.
struct KeyedDraw {
  enum Kind : uint8_t { kBool, kFloat, kDouble, kBits };
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  static constexpr uint64_t kFirstFactor = 0xBF58476D1CE4E5B9;
  static constexpr uint64_t kSecondFactor = 0x94D049BB133111EB;

  const int64_t* key;
  const int64_t* rows;
  const int64_t* columns;
  int64_t width;
  Kind kind;
  int64_t threshold;  // the chance, times 2^53
  void* out;

  C10_HOST_DEVICE void operator()(int64_t row, int64_t column) const {
    uint64_t z = *key + (static_cast<uint64_t>(rows[row] + columns[column]) * kStep);
    z = (z ^ (z >> 30)) * kFirstFactor;
    z = (z ^ (z >> 27)) * kSecondFactor;
    z ^= z >> 31;
    const int64_t at = (row * width) + column;
    const auto top = [z](int bits) { return static_cast<int64_t>(z >> (64 - bits)); };
    if (kind == kBool) static_cast<bool*>(out)[at] = top(53) < threshold;
    if (kind == kFloat) static_cast<float*>(out)[at] = static_cast<float>(top(24) | 1) * 0x1p-24F;
    if (kind == kDouble) static_cast<double*>(out)[at] = static_cast<double>(top(53) | 1) * 0x1p-53;
    if (kind == kBits) static_cast<int64_t*>(out)[at] = top(63);
  }

  C10_HOST_DEVICE void operator()(int64_t item) const { (*this)(item / width, item % width); }
};

}  // namespace anyshard
