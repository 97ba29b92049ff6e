// The fused KL divergence's passes over a pair of rows. kernels/divergence.h defines the
// arithmetic.
#pragma once

#include "kernels/cpu/row_maximum_cpu.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/divergence_columns.h"

namespace anyshard::cpu::CPU_CAPABILITY {

template <class T>
class DivergenceRow {
  using L = Lanes<T>;
  using Wide = L::Wide;
  using Vec = L::Vec;
  using Pair = L::Pair;
  static constexpr Wide kLowest = -std::numeric_limits<Wide>::infinity();

 public:
  DivergenceRow(const DivergenceRows& rows, int64_t row)
      : x_(static_cast<const T*>(rows.logits) + (row * rows.width)),
        target_(static_cast<const T*>(rows.target) + (row * rows.width)),
        width_(rows.width),
        scale_(static_cast<Wide>(rows.scale)) {}

  [[gnu::flatten]] void stats(Wide* out) const {
    const Wide max = out[divergence::kMax] = row_maximum(x_, width_);
    const Wide target_max = out[divergence::kTargetMax] = row_maximum(target_, width_);
    Pair sum{Vec(0), Vec(0)};
    Pair target_sum = sum;
    Pair gap = sum;
    for_each_step(max == kLowest ? 0 : max, target_max == kLowest ? 0 : target_max,
                  [&](int64_t, int64_t, const Terms& terms) {
                    for (int h = 0; h < 2; ++h) {
                      sum[h] = sum[h] + terms.e[h];
                      target_sum[h] = target_sum[h] + terms.target_e[h];
                      gap[h] = at::vec::fmadd(terms.target_e[h], terms.gap[h], gap[h]);
                    }
                  });
    out[divergence::kSum] = L::total(sum);
    out[divergence::kTargetSum] = L::total(target_sum);
    out[divergence::kGap] = L::total(gap);
  }

  // Either result may be null.
  [[gnu::flatten]] void gradients(const Wide* factors, T* of_logits, T* of_target) const {
    const Vec a(factors[divergence::kOfExp]);
    const Vec b(factors[divergence::kOfTargetExp]);
    const Vec c(factors[divergence::kTargetOffset]);
    for_each_step(
        factors[divergence::kShift], factors[divergence::kTargetShift],
        [&](int64_t i, int64_t count, const Terms& terms) {
          const auto store = [&](T* out, auto of_half) {
            if (out == nullptr) return;
            const Pair g{of_half(0), of_half(1)};
            count == L::kStep ? L::store(out + i, g) : L::store(out + i, g, count);
          };
          store(of_logits, [&](int h) { return (a * terms.e[h]) - (b * terms.target_e[h]); });
          store(of_target,
                [&](int h) { return terms.target_e[h] * at::vec::fmadd(b, terms.gap[h], c); });
        });
  }

 private:
  struct Terms {
    Pair e, target_e, gap;
  };

  // The lanes past the row's end hold -inf, so all their terms are 0.
  template <class Step>
  C10_ALWAYS_INLINE void for_each_step(Wide shift, Wide target_shift, Step step) const {
    const auto terms_of = [&](const Pair& x, const Pair& target) {
      Terms terms;
      for (int h = 0; h < 2; ++h) {
        const Vec own = x[h] - Vec(shift);
        const Vec theirs = target[h] - Vec(target_shift);
        terms.e[h] = Exp<Vec>::of(own, scale_);
        terms.target_e[h] = Exp<Vec>::of(theirs, scale_);
        terms.gap[h] = ((theirs - own) * Vec(scale_)) & (terms.target_e[h] != Vec(0));
      }
      return terms;
    };
    int64_t i = 0;
    for (; i + L::kStep <= width_; i += L::kStep) {
      step(i, L::kStep, terms_of(L::load(x_ + i), L::load(target_ + i)));
    }
    if (const int64_t rest = width_ - i; rest > 0) {
      const auto fill = static_cast<T>(kLowest);
      step(i, rest, terms_of(L::load(x_ + i, rest, fill), L::load(target_ + i, rest, fill)));
    }
  }

  const T* x_;
  const T* target_;
  int64_t width_;
  Wide scale_;
};

inline void divergence_stats(const DivergenceRows& rows, void* stats, int64_t begin, int64_t end) {
  with_floating_type(rows.dtype, [&]<class T>(T) {
    for (int64_t i = begin; i < end; ++i) {
      DivergenceRow<T>(rows, i).stats(static_cast<at::opmath_type<T>*>(stats) +
                                      (i * divergence::kStats));
    }
  });
}

inline void divergence_gradients(const DivergenceRows& rows, const void* factors, void* of_logits,
                                 void* of_target, int64_t begin, int64_t end) {
  with_floating_type(rows.dtype, [&]<class T>(T) {
    for (int64_t i = begin; i < end; ++i) {
      const auto row_of = [&](void* out) {
        return out == nullptr ? nullptr : static_cast<T*>(out) + (i * rows.width);
      };
      DivergenceRow<T>(rows, i).gradients(
          static_cast<const at::opmath_type<T>*>(factors) + (i * divergence::kFactors),
          row_of(of_logits), row_of(of_target));
    }
  });
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
