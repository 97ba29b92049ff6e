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

// A thread starts this many loads before it uses the first, to hide the memory's latency.
constexpr int kLoads = 4;

template <class T>
struct Logits {
  using Wide = at::opmath_type<T>;
  static constexpr Wide kLowest = -std::numeric_limits<Wide>::infinity();

  Offsets<1> offsets;
  Address logits;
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
    return reinterpret_cast<const T*>(logits + offsets(row)[0]);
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
};

template <class T>
struct RowStats : Logits<T> {
  using L = Logits<T>;
  using Wide = typename L::Wide;
  using Sums = std::array<Wide, kStats>;  // the stats of some of a row's logits
  using Shared = std::array<Sums, kWarps>;

  Wide* stats;

  // Makes the sums relative to a greater maximum.
  ANYSHARD_DEVICE void raise(Sums& sums, Wide max) const {
    const Wide gap = sums[kMax] == L::kLowest ? 0 : (sums[kMax] - max) * this->scale;
    const Wide share = quick_exp(gap);
    sums[kMax] = max;
    if (this->entropy) sums[kMoment] = share * (sums[kMoment] + (bounded_below(gap) * sums[kSum]));
    sums[kSum] *= share;
    if (this->weight != nullptr) sums[kWeighted] += gap * sums[kWeightSum];
  }

  [[nodiscard]] ANYSHARD_DEVICE Sums of_thread(const T* x, int thread) const {
    Sums sums{L::kLowest};
    this->for_share(x, thread, [&](int64_t column, auto d) {
      Wide max = sums[kMax];
      for (const Wide u : d) max = greater(max, u);
      raise(sums, max);
      for (Wide& u : d) u = (u - (max == L::kLowest ? 0 : max)) * this->scale;
      for (const Wide each : d) sums[kSum] += quick_exp(each);
      if (this->entropy) {
        for (const Wide each : d) sums[kMoment] += quick_exp(each) * bounded_below(each);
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

  // Gives each of `lanes` neighbouring threads the stats of them all.
  ANYSHARD_DEVICE void merge(Sums& sums, const ThreadBlock& block, int lanes) const {
    const auto add_up = [&](Wide& sum) {
      for (int bit = 1; bit < lanes; bit *= 2) sum += block.shuffle(sum, bit);
    };
    Wide max = sums[kMax];
    for (int bit = 1; bit < lanes; bit *= 2) max = greater(max, block.shuffle(max, bit));
    raise(sums, max);
    add_up(sums[kSum]);
    if (this->entropy) add_up(sums[kMoment]);
    if (this->weight == nullptr) return;
    add_up(sums[kWeighted]);
    add_up(sums[kWeightSum]);
  }

  ANYSHARD_DEVICE void operator()(int64_t row, const ThreadBlock& block, Shared& of_warps) const {
    const int thread = block.thread();
    const T* x = this->row_at(row);
    Wide* out = stats + (row * (kStats + this->picks));
    for (int64_t j = thread; j < this->picks; j += kThreads) {
      const int64_t c = this->column(row, j);
      out[kStats + j] = c < 0 ? 0 : this->capped(x[c]);
    }
    Sums sums{0, 1};
    if (!skips(row)) {
      sums = of_thread(x, thread);
      merge(sums, block, kLanes);
      if (thread % kLanes == 0) of_warps[thread / kLanes] = sums;
      block.barrier();
      if (thread >= kLanes) return;
      sums = of_warps[thread % kWarps];
      merge(sums, block, kWarps);
    }
    for (int stat = 0; thread == 0 && stat < kStats; ++stat) out[stat] = sums[stat];
  }
};

// The picked classes are computed first and written last, since the logits may be overwritten.
template <class T>
struct RowGradient : Logits<T> {
  using L = Logits<T>;
  using Wide = typename L::Wide;
  using Shared = char;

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
        g[k] = quick_exp(d(k)) * (f[kOfExp] + (f[kOfExpMoment] * bounded_below(d(k))));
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
      store_whole(to, pack);
    } else {
      for (size_t k = 0; k < kCount; ++k) to[k] = pack.items[k];
    }
  }

  ANYSHARD_DEVICE void operator()(int64_t row, const ThreadBlock& block, Shared& /*none*/) const {
    const int thread = block.thread();
    const int64_t picks = this->picks;
    const Wide* own = factors + (row * (kFactors + picks));
    const std::array<Wide, kFactors> f{own[0], own[1], own[2], own[3]};
    const T* x = this->row_at(row);
    T* out = gradient + (row * this->width);
    for (int64_t j = thread; j < picks; j += kThreads) {
      const int64_t c = this->column(row, j);
      if (c < 0) continue;
      Wide extra = 0;
      for (int64_t other = 0; other < picks; ++other) {
        if (this->column(row, other) == c) extra += own[kFactors + other];
      }
      picked[(row * picks) + j] = at(f, c, std::array{this->capped(x[c])}, extra)[0];
    }
    if (out == x) block.barrier();
    this->for_share(x, thread, [&](int64_t column, const auto& u) {
      store(out + column, at(f, column, u, 0));
    });
    block.barrier();
    for (int64_t j = thread; j < picks; j += kThreads) {
      const int64_t c = this->column(row, j);
      bool writes = c >= 0;  // of the picks of one class, the first
      for (int64_t other = 0; writes && other < j; ++other) writes = this->column(row, other) != c;
      if (writes) out[c] = static_cast<T>(picked[(row * picks) + j]);
    }
  }
};

}  // namespace

void row_stats(const Rows& rows, const at::TensorBase& stats) {
  with_floating(rows.logits.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    auto* out = static_cast<at::opmath_type<T>*>(stats.mutable_data_ptr());
    for_each_block(stats, stats.size(0), RowStats<T>{Logits<T>(rows), out});
  });
}

void row_gradient(const Rows& rows, const at::TensorBase& factors, const at::TensorBase& scratch,
                  const at::TensorBase& gradient) {
  with_floating(rows.logits.scalar_type(), [&](auto zero) {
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
