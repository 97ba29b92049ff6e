#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace anyshard {

// Tells ranks that meant to pass the same values whether they did. Not proof against an adversary.
inline uint64_t checksum(const void* data, size_t bytes, uint64_t seed = 0) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  uint64_t state = (seed + bytes) * kOdd;
  const auto absorb = [&](size_t at, size_t length) {
    uint64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(data) + at, length);
    state = std::rotl((state ^ word) * kOdd, 29);
  };
  for (size_t at = 0; at + 8 <= bytes; at += 8) absorb(at, 8);
  if (bytes % 8 != 0) absorb(bytes - (bytes % 8), bytes % 8);
  return state;
}

inline uint64_t mixed(uint64_t digest, uint64_t value) {
  return checksum(&value, sizeof(value), digest);
}

}  // namespace anyshard
