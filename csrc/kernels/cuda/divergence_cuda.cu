// The KL divergence's passes: one block for each pair of rows, which it reads once.
// kernels/divergence.h defines the arithmetic.
#include <ATen/OpMathType.h>

#include <limits>

#include "kernels/cuda/arithmetic.h"
#include "kernels/cuda/block_sums.h"
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"
#include "kernels/divergence_columns.h"

namespace anyshard::cuda {
namespace {

template <class T>
struct PairsOfRows {
  using Wide = at::opmath_type<T>;
  static constexpr Wide kLowest = -std::numeric_limits<Wide>::infinity();
  static constexpr int kAtOnce = 8;  // loads from each row that a thread starts together
  using Loaded = std::array<Wide, kAtOnce>;

  const T* logits;
  const T* target;
  int64_t width;
  Wide scale;

  explicit PairsOfRows(const RowPairs& rows)
      : logits(static_cast<const T*>(rows.logits.const_data_ptr())),
        target(static_cast<const T*>(rows.target.const_data_ptr())),
        width(rows.logits.size(1)),
        scale(static_cast<Wide>(rows.scale)) {}

  // Calls visit(column, logits, targets), whose entries are kThreads columns apart. Past the row's
  // end they are -inf, so all their terms are 0.
  template <class Visit>
  ANYSHARD_DEVICE void for_share(int64_t row, int thread, Visit visit) const {
    for (int64_t first = thread; first < width; first += int64_t{kAtOnce} * kThreads) {
      Loaded x{}, y{};
      ANYSHARD_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const int64_t column = first + (k * kThreads);
        x[k] = column < width ? static_cast<Wide>(logits[(row * width) + column]) : kLowest;
        y[k] = column < width ? static_cast<Wide>(target[(row * width) + column]) : kLowest;
      }
      visit(first, x, y);
    }
  }
};

template <class T>
struct DivergenceStats : PairsOfRows<T> {
  using P = PairsOfRows<T>;
  using Wide = typename P::Wide;
  using Sums = std::array<Wide, divergence::kStats>;  // of some of a row's columns
  using Shared = std::array<Sums, kWarps>;

  Wide* stats;

  static ANYSHARD_DEVICE Wide shift_for(Wide max) { return max == P::kLowest ? 0 : max; }

  // The same sums, relative to greater maxima.
  [[nodiscard]] ANYSHARD_DEVICE Sums raised(const Sums& sums, Wide max, Wide target_max) const {
    const auto fall = [&](Wide from, Wide to) {
      return from == P::kLowest ? 0 : (from - to) * this->scale;
    };
    const Wide own = fall(sums[divergence::kMax], max);
    const Wide theirs = fall(sums[divergence::kTargetMax], target_max);
    const Wide share = quick_exp(theirs);
    const Wide target_sum = sums[divergence::kTargetSum] * share;
    return {max, sums[divergence::kSum] * quick_exp(own), target_max, target_sum,
            target_sum == 0 ? 0 : (sums[divergence::kGap] * share) + (target_sum * (theirs - own))};
  }

  ANYSHARD_DEVICE void operator()(int64_t row, const ThreadBlock& block, Shared& of_warps) const {
    Sums sums{P::kLowest, 0, P::kLowest, 0, 0};
    this->for_share(row, block.thread(), [&](int64_t /*column*/, const auto& x, const auto& y) {
      Wide max = sums[divergence::kMax];
      Wide target_max = sums[divergence::kTargetMax];
      for (const Wide each : x) max = greater(max, each);
      for (const Wide each : y) target_max = greater(target_max, each);
      sums = raised(sums, max, target_max);
      ANYSHARD_UNROLL
      for (int k = 0; k < P::kAtOnce; ++k) {
        const Wide d = (x[k] - shift_for(max)) * this->scale;
        const Wide target_d = (y[k] - shift_for(target_max)) * this->scale;
        const Wide target_e = quick_exp(target_d);
        sums[divergence::kSum] += quick_exp(d);
        sums[divergence::kTargetSum] += target_e;
        sums[divergence::kGap] += target_e == 0 ? 0 : target_e * (target_d - d);
      }
    });
    sums = merged_over_block(sums, block, of_warps, [&](const Sums& a, const Sums& b) {
      const Wide max = greater(a[divergence::kMax], b[divergence::kMax]);
      const Wide target_max = greater(a[divergence::kTargetMax], b[divergence::kTargetMax]);
      Sums both = Added()(raised(a, max, target_max), raised(b, max, target_max));
      both[divergence::kMax] = max;
      both[divergence::kTargetMax] = target_max;
      return both;
    });
    for (int stat = 0; block.thread() == 0 && stat < divergence::kStats; ++stat) {
      stats[(row * divergence::kStats) + stat] = sums[stat];
    }
  }
};

template <class T>
struct DivergenceGradients : PairsOfRows<T> {
  using P = PairsOfRows<T>;
  using Wide = typename P::Wide;
  using Shared = char;

  const Wide* factors;
  T* of_logits;  // either may be null
  T* of_target;

  ANYSHARD_DEVICE void operator()(int64_t row, const ThreadBlock& block, Shared& /*none*/) const {
    std::array<Wide, divergence::kFactors> f{};
    for (int k = 0; k < divergence::kFactors; ++k) f[k] = factors[(row * divergence::kFactors) + k];
    const Wide b = f[divergence::kOfTargetExp];
    this->for_share(row, block.thread(), [&](int64_t first, const auto& x, const auto& y) {
      ANYSHARD_UNROLL
      for (int k = 0; k < P::kAtOnce; ++k) {
        const int64_t column = first + (k * kThreads);
        if (column >= this->width) break;
        const Wide d = (x[k] - f[divergence::kShift]) * this->scale;
        const Wide target_d = (y[k] - f[divergence::kTargetShift]) * this->scale;
        const Wide target_e = quick_exp(target_d);
        const int64_t at = (row * this->width) + column;
        if (of_logits != nullptr) {
          of_logits[at] = static_cast<T>((f[divergence::kOfExp] * quick_exp(d)) - (b * target_e));
        }
        if (of_target != nullptr) {
          const Wide gap = target_e == 0 ? 0 : target_d - d;
          of_target[at] = static_cast<T>(target_e * (f[divergence::kTargetOffset] + (b * gap)));
        }
      }
    });
  }
};

}  // namespace

void divergence_stats(const RowPairs& rows, const at::TensorBase& stats) {
  with_floating(rows.logits.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    auto* out = static_cast<at::opmath_type<T>*>(stats.mutable_data_ptr());
    for_each_block(stats, stats.size(0), DivergenceStats<T>{PairsOfRows<T>(rows), out});
  });
}

void divergence_gradients(const RowPairs& rows, const at::TensorBase& factors,
                          const at::TensorBase& of_logits, const at::TensorBase& of_target) {
  with_floating(rows.logits.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const auto data = [](const at::TensorBase& x) {
      return x.defined() ? static_cast<T*>(x.mutable_data_ptr()) : nullptr;
    };
    const auto* in = static_cast<const at::opmath_type<T>*>(factors.const_data_ptr());
    for_each_block(
        factors, factors.size(0),
        DivergenceGradients<T>{PairsOfRows<T>(rows), in, data(of_logits), data(of_target)});
  });
}

}  // namespace anyshard::cuda
