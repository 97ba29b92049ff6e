// The loss's passes: one block for each row, which it reads once. No atomics, so it is
// deterministic.
#include <ATen/OpMathType.h>

#include <cmath>
#include <limits>

#include "kernels/cuda/arithmetic.h"
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

// What a thread loads or stores in one instruction.
template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  std::array<T, kSize> items;
};

// A thread starts this many loads before it uses the first, to hide the memory's latency.
constexpr int kLoads = 4;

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

  template <size_t kCount>
  [[nodiscard]] ANYSHARD_DEVICE auto capped(const std::array<T, kCount>& x) const {
    std::array<Wide, kCount> u{};
    for (size_t k = 0; k < kCount; ++k) u[k] = static_cast<Wide>(x[k]);
    if (softcap != 0) {
      for (Wide& each : u) each = capped(each);
    }
    return u;
  }

  // Calls visit(column, capped logits from there on) for this thread's share of the row `x`: whole
  // packs, and single logits before the row's first 16-byte boundary and after its last.
  template <class Visit>
  ANYSHARD_DEVICE void for_share(const T* x, int thread, Visit visit) const {
    constexpr int kSize = Pack<T>::kSize;
    const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(x) % 16 / sizeof(T));
    const int64_t head = before < width ? before : width;
    const int64_t count = (width - head) / kSize;
    const int64_t single = thread < head ? thread : thread + (count * kSize);
    if (single < width) visit(single, capped(std::array<T, 1>{x[single]}));
    const auto* packs = reinterpret_cast<const Pack<T>*>(x + head);
    for (int64_t first = thread; first < count; first += kLoads * kThreads) {
      std::array<Pack<T>, kLoads> loaded{};
      ANYSHARD_UNROLL
      for (int k = 0; k < kLoads; ++k) {
        if (const int64_t at = first + (k * kThreads); at < count) loaded[k] = packs[at];
      }
      ANYSHARD_UNROLL
      for (int k = 0; k < kLoads; ++k) {
        if (const int64_t at = first + (k * kThreads); at < count)
          visit(head + (at * kSize), capped(loaded[k].items));
      }
    }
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
  static constexpr int kHalvings = 8;
  static constexpr int kPhases = kHalvings + 2;
  static_assert(1 << kHalvings == kThreads);

  Wide* stats;

  // Makes the sums relative to a greater maximum.
  ANYSHARD_DEVICE void raise(Shared& sums, Wide max) const {
    const Wide gap = sums[kMax] == L::kLowest ? 0 : (sums[kMax] - max) * this->scale;
    const Wide share = quick_exp(gap);
    sums[kMax] = max;
    if (this->entropy) sums[kMoment] = share * (sums[kMoment] + (L::finite(gap) * sums[kSum]));
    sums[kSum] *= share;
    if (this->weight != nullptr) sums[kWeighted] += gap * sums[kWeightSum];
  }

  [[nodiscard]] ANYSHARD_DEVICE Shared of_thread(const T* x, int thread) const {
    Shared sums{L::kLowest};
    this->for_share(x, thread, [&](int64_t column, auto d) {
      Wide max = sums[kMax];
      for (const Wide u : d) max = greater(max, u);
      raise(sums, max);
      for (Wide& u : d) u = (u - (max == L::kLowest ? 0 : max)) * this->scale;
      for (const Wide each : d) sums[kSum] += quick_exp(each);
      if (this->entropy) {
        for (const Wide each : d) sums[kMoment] += quick_exp(each) * L::finite(each);
      }
      if (this->weight == nullptr) return;
      for (size_t k = 0; k < d.size(); ++k) {
        sums[kWeighted] += this->weight[column + k] * d[k];
        sums[kWeightSum] += this->weight[column + k];
      }
    });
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
      if (thread < kStats) out[thread] = shared[0][thread];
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

  // The gradient of the capped logits `u`, from `column` on. `extra` is a picked class's term.
  template <size_t kCount>
  [[nodiscard]] ANYSHARD_DEVICE auto at(const std::array<Wide, kFactors>& f, int64_t column,
                                        const std::array<Wide, kCount>& u, Wide extra) const {
    std::array<Wide, kCount> g{};
    const bool dense = f[kOfExp] != 0 || f[kOfExpMoment] != 0 || f[kOfWeight] != 0;
    if (!dense && extra == 0) return g;  // an ignored row may hold NaN
    const auto d = [&](size_t k) { return (u[k] - f[kShift]) * this->scale; };
    if (dense && this->entropy) {
      for (size_t k = 0; k < kCount; ++k)
        g[k] = quick_exp(d(k)) * (f[kOfExp] + (f[kOfExpMoment] * L::finite(d(k))));
    } else if (dense) {
      for (size_t k = 0; k < kCount; ++k) g[k] = quick_exp(d(k)) * f[kOfExp];
    }
    if (dense && this->weight != nullptr) {
      for (size_t k = 0; k < kCount; ++k) g[k] += f[kOfWeight] * this->weight[column + k];
    }
    g[0] += extra;
    if (this->softcap == 0) return g;
    for (size_t k = 0; k < kCount; ++k) {
      const Wide tanh = u[k] / this->softcap;
      g[k] *= 1 - (tanh * tanh);
    }
    return g;
  }

  // A row of the gradient is aligned as its logits are, unless they are a slice of a wider tensor.
  template <size_t kCount>
  static ANYSHARD_DEVICE void store(T* to, const std::array<Wide, kCount>& g) {
    Pack<T> pack{};
    for (size_t k = 0; k < kCount; ++k) pack.items[k] = static_cast<T>(g[k]);
    if (kCount == Pack<T>::kSize && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      *reinterpret_cast<Pack<T>*>(to) = pack;
    } else {
      for (size_t k = 0; k < kCount; ++k) to[k] = pack.items[k];
    }
  }

  ANYSHARD_DEVICE void operator()(int phase, int64_t row, int thread, Shared* /*shared*/) const {
    const int64_t picks = this->picks;
    const Wide* own = factors + (row * (kFactors + picks));
    const std::array<Wide, kFactors> f{own[0], own[1], own[2], own[3]};
    const T* x = this->row_at(row);
    T* out = gradient + (row * this->width);
    if (phase == 1) {
      this->for_share(x, thread, [&](int64_t column, const auto& u) {
        store(out + column, at(f, column, u, 0));
      });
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
      picked[(row * picks) + j] = at(f, c, std::array{this->capped(x[c])}, extra)[0];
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
