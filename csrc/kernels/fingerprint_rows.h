// What a device leaves of each stretch of a tensor, for kernels/device_fingerprint.h.
//
// Element i has 64 random bits. Its float, times a weight made of those, goes to lane i % 8. Its
// integer, or the kind of its special float, goes to the hash times those bits with the lowest set.
#pragma once

#include <array>
#include <cstdint>

namespace anyshard {

struct FingerprintRow {
  static constexpr int kLanes = 8;
  static constexpr int64_t kWords = kLanes + 2;

  // The bits are i + 1 times this, that xor its upper half, and that times this again.
  static constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  // A float is special from its dtype's greatest power of 2 on, or from this, whose square has
  // room.
  static constexpr double kLeastSpecial = 0x1p480;

  std::array<double, kLanes> lanes;
  double squares;
  uint64_t hash;
};

}  // namespace anyshard
