// The inner loop of a masked gather. Its time goes to cache and TLB misses, so it works out a batch
// of addresses with vectors and then loads them back to back, and many misses overlap.
#pragma once

#include <array>
#include <cstring>

#include "kernels/cpu/vector_kernels.h"

namespace anyshard::cpu::CPU_CAPABILITY {

template <size_t kSize, bool kWithinRow>
bool gather_items(std::byte* __restrict to, uintptr_t from, const int64_t* index, int64_t count,
                  const ShardLine& where) {
  constexpr int64_t kBatch = 64;
  const uint64_t step = where.step, stride = where.stride;
  const uint64_t start = where.start, length = where.length;
  static constexpr std::array<std::byte, kSize> kZero{};
  const auto zero = reinterpret_cast<uintptr_t>(kZero.data());
  int64_t signs = 0;
  const auto address_of = [&](int64_t i) {
    signs |= index[i];
    const uint64_t local = static_cast<uint64_t>(index[i]) - start;
    const uint64_t offset = kWithinRow ? local * kSize : (i * step) + (local * stride);
    // Selects the address with a mask and not a branch, since which indices this rank owns is
    // unpredictable.
    return zero + ((from - zero + offset) & -static_cast<uintptr_t>(local < length));
  };
  const auto load = [&](int64_t i, uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::memcpy(to + (i * kSize), reinterpret_cast<const void*>(address), kSize);
    asm volatile("" ::: "memory");  // or the compiler assembles vectors from them, which is slower
  };
  int64_t done = 0;
  for (; done + kBatch <= count; done += kBatch) {
    std::array<uintptr_t, kBatch> addresses;  // NOLINT(*-member-init)
    for (int64_t i = 0; i < kBatch; ++i) addresses[i] = address_of(done + i);
    asm volatile("" : : "r"(addresses.data()) : "memory");
#pragma GCC unroll 16
    for (int64_t i = 0; i < kBatch; ++i) load(done + i, addresses[i]);
  }
  for (; done < count; ++done) load(done, address_of(done));
  return signs < 0;
}

template <size_t kSize = 1>
GatherLine gather_line(int64_t item_size, bool within_row) {
  if (item_size == kSize)
    return within_row ? gather_items<kSize, true> : gather_items<kSize, false>;
  if constexpr (kSize < 16) return gather_line<2 * kSize>(item_size, within_row);
  return nullptr;
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
