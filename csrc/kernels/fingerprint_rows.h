// The partial sums that a GPU computes for each stretch of a tensor, for
// kernels/device_fingerprint.h.
//
// Element i gets 64 pseudo-random bits. A float is multiplied by a weight made from those, and
// added to lane i % 8. An integer, or the kind of a special float, is multiplied by the bits (made
// odd) and added to the hash.
#pragma once

#include <array>
#include <cstdint>

namespace anyshard {

struct FingerprintRow {
  static constexpr int kLanes = 8;
  static constexpr int64_t kWords = kLanes + 2;

  // Element i's bits are: (i + 1) times this constant, xor its own upper half, times this constant
  // again.
  static constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  // A float counts as special from its dtype's greatest power of 2 on, or from this value, whose
  // square still fits in a double.
  static constexpr double kLeastSpecial = 0x1p480;

  std::array<double, kLanes> lanes;
  double squares;
  uint64_t hash;
};

}  // namespace anyshard
