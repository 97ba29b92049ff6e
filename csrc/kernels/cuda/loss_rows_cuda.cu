// The loss's passes: one block for each row, which it reads once. No atomics, so it is
// deterministic.
#include <ATen/OpMathType.h>

#include <cmath>
#include <limits>

#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

// A thread loads this many logits at once, and rescales its sums once for them all.
constexpr int kTile = 8;

template <class T>
struct Logits {
  using Wide = at::opmath_type<T>;
  static constexpr Wide kLowest = -std::numeric_limits<Wide>::infinity();

  Offsets<1> offsets;
  uintptr_t logits;
  const int64_t* index;
  const Wide* weight;
  int64_t width;
  int64_t picks;
  int64_t start;
  Wide softcap;
  Wide scale;
  bool entropy;
  bool skip_ignored;

  explicit Logits(const Rows& rows)
      : logits(address_of(rows.logits)),
        index(static_cast<const int64_t*>(rows.index.const_data_ptr())),
        weight(rows.weight.defined() ? static_cast<const Wide*>(rows.weight.const_data_ptr())
                                     : nullptr),
        width(rows.logits.size(-1)),
        picks(rows.index.size(1)),
        start(rows.options.start),
        softcap(static_cast<Wide>(rows.options.softcap)),
        scale(static_cast<Wide>(rows.options.scale)),
        entropy(rows.options.entropy),
        skip_ignored(rows.options.skip_ignored) {
    for (int64_t d = rows.logits.dim() - 2; d >= 0; --d)
      offsets.add(rows.logits.size(d), {byte_stride(rows.logits, d)});
  }

  [[nodiscard]] ANYSHARD_DEVICE const T* row_at(int64_t row) const {
    return reinterpret_cast<const T*>(logits + offsets(row)[0]);  // NOLINT(*-int-to-ptr)
  }

  [[nodiscard]] ANYSHARD_DEVICE Wide capped(Wide x) const {
    return softcap != 0 ? std::tanh(x / softcap) * softcap : x;
  }

  // This thread's logits from `first` on, capped.
  [[nodiscard]] ANYSHARD_DEVICE std::array<Wide, kTile> tile(const T* x, int64_t first) const {
    std::array<Wide, kTile> u{};
    for (int k = 0; k < kTile; ++k)
      u[k] = first + (k * kThreads) < width ? static_cast<Wide>(x[first + (k * kThreads)]) : 0;
    for (int k = 0; k < kTile; ++k) u[k] = first + (k * kThreads) < width ? capped(u[k]) : kLowest;
    return u;
  }

  // A pick's column in this shard, or -1.
  [[nodiscard]] ANYSHARD_DEVICE int64_t column(int64_t row, int64_t pick) const {
    const int64_t global = index[(row * picks) + pick];
    return global >= start && global - start < width ? global - start : -1;
  }

  // Keeps 0 * -inf out of a product with exp(d), which is 0 long before this bound.
  static ANYSHARD_DEVICE Wide finite(Wide d) { return d < -10000 ? -10000 : d; }
};

template <class T>
struct RowStats : Logits<T> {
  using L = Logits<T>;
  using Wide = typename L::Wide;
  using Shared = std::array<Wide, kStats>;  // the stats of some of a row's logits
  static constexpr int kHalvings = 9;
  static constexpr int kPhases = kHalvings + 2;
  static_assert(1 << kHalvings == kThreads);

  Wide* stats;

  static ANYSHARD_DEVICE Wide greater(Wide a, Wide b) { return a > b || std::isnan(a) ? a : b; }

  // Makes the sums relative to a greater maximum.
  ANYSHARD_DEVICE void raise(Shared& sums, Wide max) const {
    const Wide gap = sums[kMax] == L::kLowest ? 0 : (sums[kMax] - max) * this->scale;
    const Wide share = std::exp(gap);
    sums[kMax] = max;
    sums[kMoment] = share * (sums[kMoment] + (L::finite(gap) * sums[kSum]));
    sums[kSum] *= share;
    if (this->weight != nullptr) sums[kWeighted] += gap * sums[kWeightSum];
  }

  [[nodiscard]] ANYSHARD_DEVICE Shared of_thread(const T* x, int thread) const {
    Shared sums{L::kLowest};
    for (int64_t first = thread; first < this->width; first += kTile * kThreads) {
      const auto u = this->tile(x, first);
      Wide max = sums[kMax];
      for (int k = 0; k < kTile; ++k) max = greater(max, u[k]);
      raise(sums, max);
      for (int k = 0; k < kTile; ++k) {
        const Wide d = (u[k] - (max == L::kLowest ? 0 : max)) * this->scale;
        const Wide e = std::exp(d);
        sums[kSum] += e;
        if (this->entropy) sums[kMoment] += e * L::finite(d);
        if (const int64_t c = first + (k * kThreads); this->weight != nullptr && c < this->width) {
          sums[kWeighted] += this->weight[c] * d;
          sums[kWeightSum] += this->weight[c];
        }
      }
    }
    return sums;
  }

  [[nodiscard]] ANYSHARD_DEVICE bool skips(int64_t row) const {
    for (int64_t j = 0; this->skip_ignored && j < this->picks; ++j) {
      if (this->index[(row * this->picks) + j] >= 0) return false;
    }
    return this->skip_ignored;
  }

  ANYSHARD_DEVICE void operator()(int phase, int64_t row, int thread, Shared* shared) const {
    if (phase == 0) {
      shared[thread] =
          skips(row) ? Shared{0, Wide(thread == 0)} : of_thread(this->row_at(row), thread);
    } else if (phase <= kHalvings) {
      if (thread >= kThreads >> phase) return;
      Shared a = shared[thread];
      Shared b = shared[thread + (kThreads >> phase)];
      const Wide max = greater(a[kMax], b[kMax]);
      raise(a, max);
      raise(b, max);
      for (int stat = kSum; stat < kStats; ++stat) a[stat] += b[stat];
      shared[thread] = a;
    } else {
      Wide* out = stats + (row * (kStats + this->picks));
      if (thread < kStats)
        out[thread] = thread == kMoment && !this->entropy ? 0 : shared[0][thread];
      for (int64_t j = thread; j < this->picks; j += kThreads) {
        const int64_t c = this->column(row, j);
        out[kStats + j] = c < 0 ? 0 : this->capped(this->row_at(row)[c]);
      }
    }
  }
};

// The picked classes are computed first and written last, since the logits may be overwritten.
template <class T>
struct RowGradient : Logits<T> {
  using L = Logits<T>;
  using Wide = typename L::Wide;
  using Shared = char;
  static constexpr int kPhases = 3;

  const Wide* factors;
  Wide* picked;
  T* gradient;

  [[nodiscard]] ANYSHARD_DEVICE Wide at(const std::array<Wide, kFactors>& f, Wide u, int64_t c,
                                        Wide extra) const {
    const bool dense = f[kOfExp] != 0 || f[kOfExpMoment] != 0 || f[kOfWeight] != 0;
    if (!dense && extra == 0) return 0;  // an ignored row may hold NaN
    Wide g = 0;
    if (dense) {
      const Wide d = (u - f[kShift]) * this->scale;
      g = std::exp(d) * (this->entropy ? f[kOfExp] + (f[kOfExpMoment] * L::finite(d)) : f[kOfExp]);
      if (this->weight != nullptr) g += f[kOfWeight] * this->weight[c];
    }
    if (this->softcap == 0) return g + extra;
    const Wide tanh = u / this->softcap;
    return (g + extra) * (1 - (tanh * tanh));
  }

  ANYSHARD_DEVICE void operator()(int phase, int64_t row, int thread, Shared* /*shared*/) const {
    const int64_t picks = this->picks;
    const Wide* own = factors + (row * (kFactors + picks));
    const std::array<Wide, kFactors> f{own[0], own[1], own[2], own[3]};
    const T* x = this->row_at(row);
    T* out = gradient + (row * this->width);
    for (int64_t first = thread; phase == 1 && first < this->width; first += kTile * kThreads) {
      const auto u = this->tile(x, first);
      for (int k = 0; k < kTile; ++k) {
        if (const int64_t c = first + (k * kThreads); c < this->width)
          out[c] = static_cast<T>(at(f, u[k], c, 0));
      }
    }
    for (int64_t j = thread; phase != 1 && j < picks; j += kThreads) {
      const int64_t c = this->column(row, j);
      if (c < 0) continue;
      if (phase == 2) {
        out[c] = static_cast<T>(picked[(row * picks) + j]);  // picks of one class write one value
        continue;
      }
      Wide extra = 0;
      for (int64_t other = 0; other < picks; ++other) {
        if (this->column(row, other) == c) extra += own[kFactors + other];
      }
      picked[(row * picks) + j] = at(f, this->capped(x[c]), c, extra);
    }
  }
};

template <class Body>
void with_logits(const Rows& rows, Body body) {
  const at::ScalarType dtype = rows.logits.scalar_type();
  if (dtype == at::kFloat) body(0.0F);
  if (dtype == at::kDouble) body(0.0);
  if (dtype == at::kBFloat16) body(at::BFloat16(0));
  if (dtype == at::kHalf) body(at::Half(0));
}

}  // namespace

void row_stats(const Rows& rows, const at::TensorBase& stats) {
  with_logits(rows, [&](auto zero) {
    using T = decltype(zero);
    auto* out = static_cast<at::opmath_type<T>*>(stats.mutable_data_ptr());
    for_each_block(stats, stats.size(0), RowStats<T>{Logits<T>(rows), out});
  });
}

void row_gradient(const Rows& rows, const at::TensorBase& factors, const at::TensorBase& scratch,
                  const at::TensorBase& gradient) {
  with_logits(rows, [&](auto zero) {
    using T = decltype(zero);
    using Wide = at::opmath_type<T>;
    for_each_block(
        factors, factors.size(0),
        RowGradient<T>{Logits<T>(rows), static_cast<const Wide*>(factors.const_data_ptr()),
                       static_cast<Wide*>(scratch.mutable_data_ptr()),
                       static_cast<T*>(gradient.mutable_data_ptr())});
  });
}

}  // namespace anyshard::cuda
