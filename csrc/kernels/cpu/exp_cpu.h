// exp(x * scale) for the loss, where x is at most 0. It is exactly 0 at -inf and 1 at 0.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <numbers>

namespace anyshard::cpu::CPU_CAPABILITY {

template <class Vec>
struct Exp {
  static constexpr bool kKeepsNan = false;
  static C10_ALWAYS_INLINE Vec of(const Vec& x, Vec::value_type scale) {
    return (x * Vec(scale)).exp_u20();
  }
};

#ifdef CPU_CAPABILITY_AVX512
// AVX-512 splits off the fraction and applies the power of two in one instruction each, which
// halves the work of exp_u20.
template <>
struct Exp<at::vec::Vectorized<float>> {
  using Vec = at::vec::Vectorized<float>;
  static constexpr bool kKeepsNan = true;

  static C10_ALWAYS_INLINE Vec of(const Vec& x, float scale) {
    const Vec power = x * Vec(scale * std::numbers::log2e_v<float>);
    const Vec f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    // A minimax fit of 2^f on [0, 1), with a relative error under 1e-7.
    Vec p(0.00186713958F);
    for (const float c : {0.00901701018F, 0.0557999275F, 0.240164446F, 0.693151312F, 1.0F})
      p = at::vec::fmadd(p, f, Vec(c));
    // A subnormal result would be slow, so it is 0.
    const __mmask16 normal = _mm512_cmp_ps_mask(power, Vec(-125), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(normal, p, power);
  }
};
#elif defined(CPU_CAPABILITY_AVX2)
template <>
struct Exp<at::vec::Vectorized<float>> {
  using Vec = at::vec::Vectorized<float>;
  static constexpr bool kKeepsNan = true;

  static C10_ALWAYS_INLINE Vec of(const Vec& x, float scale) {
    // The instruction gives its second operand where that is NaN.
    const Vec power = _mm256_max_ps(Vec(-127), x * Vec(scale * std::numbers::log2e_v<float>));
    // This addition rounds to a whole number, and leaves its biased exponent in the lowest bits.
    const Vec rounder(0x1.8p23F + 127);
    const Vec rounded = power + rounder;
    const Vec f = power - (rounded - rounder);
    // A minimax fit of 2^f on [-1/2, 1/2], with a relative error under 1e-7.
    Vec p(0.00132647272F);
    for (const float c : {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F})
      p = at::vec::fmadd(p, f, Vec(c));
    return p * Vec(_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(rounded), 23)));
  }
};
#endif

}  // namespace anyshard::cpu::CPU_CAPABILITY
