// Loads and stores that widen half precision to float32 and narrow it again.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <cstring>

namespace anyshard::cpu::CPU_CAPABILITY {

// One step of a loop over T: two vectors of T's arithmetic type, which one vector of halves fills.
template <class T>
struct Lanes {
  using Wide = at::opmath_type<T>;
  using Vec = at::vec::Vectorized<Wide>;
  using Pair = std::array<Vec, 2>;
  static constexpr int64_t kHalf = Vec::size();
  static constexpr int64_t kStep = 2 * kHalf;

  static C10_ALWAYS_INLINE Pair load(const T* from) {
    if constexpr (std::is_same_v<T, Wide>) {
      return {Vec::loadu(from), Vec::loadu(from + kHalf)};
#ifdef CPU_CAPABILITY_AVX2
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      // Each half is widened as it is loaded, which saves the shuffles between them.
      const auto widen = [](const T* half) {
        const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(half));
        return Vec(_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16)));
      };
      return {widen(from), widen(from + kHalf)};
#endif
    } else {
      auto [low, high] = at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(from));
      return {low, high};
    }
  }

  static C10_ALWAYS_INLINE void store(T* to, const Pair& pair) {
    if constexpr (std::is_same_v<T, Wide>) {
      pair[0].store(to);
      pair[1].store(to + kHalf);
    } else {
      at::vec::convert_from_float<T>(pair[0], pair[1]).store(to);
    }
  }

  // As `store`, to a cache line's start and past the cache. `end_streaming` must follow.
  static C10_ALWAYS_INLINE void stream(T* to, const Pair& pair) {
#ifdef CPU_CAPABILITY_AVX512
    alignas(64) std::array<T, kStep> values;  // NOLINT(*-member-init)
    store(values.data(), pair);
    for (size_t i = 0; i < sizeof(values) / 64; ++i) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to) + i,
                          _mm512_load_si512(reinterpret_cast<__m512i*>(values.data()) + i));
    }
#elif defined(CPU_CAPABILITY_AVX2)
    alignas(32) std::array<T, kStep> values;  // NOLINT(*-member-init)
    store(values.data(), pair);
    for (size_t i = 0; i < sizeof(values) / 32; ++i) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i,
                          _mm256_load_si256(reinterpret_cast<__m256i*>(values.data()) + i));
    }
#else
    store(to, pair);
#endif
  }

  // The last, short step. The lanes past `count` hold `fill`.
  static Pair load(const T* from, int64_t count, T fill) {
    std::array<T, kStep> padded;  // NOLINT(*-member-init)
    padded.fill(fill);
    std::memcpy(padded.data(), from, count * sizeof(T));
    return load(padded.data());
  }

  static void store(T* to, const Pair& pair, int64_t count) {
    std::array<T, kStep> padded;  // NOLINT(*-member-init)
    store(padded.data(), pair);
    std::memcpy(to, padded.data(), count * sizeof(T));
  }

  static std::array<Wide, kStep> scalars(const Pair& pair) {
    std::array<Wide, kStep> values;  // NOLINT(*-member-init)
    pair[0].store(values.data());
    pair[1].store(values.data() + kHalf);
    return values;
  }

  static Wide total(const Pair& pair) {
    double result = 0;
    for (const Wide value : scalars(pair)) result += value;
    return static_cast<Wide>(result);
  }
};

// Calls `visit` with a zero of the type that logits of this dtype have.
template <class Visit>
void with_floating_type(c10::ScalarType dtype, Visit visit) {
  if (dtype == c10::kFloat) visit(0.0F);
  if (dtype == c10::kDouble) visit(0.0);
  if (dtype == c10::kBFloat16) visit(c10::BFloat16(0));
  if (dtype == c10::kHalf) visit(c10::Half(0));
}

inline void end_streaming() {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  _mm_sfence();
#endif
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
