// The fused loss's passes over a row of logits. kernels/loss_rows.h defines the arithmetic.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/cpu/row_maximum_cpu.h"
#include "kernels/cpu/vector_kernels.h"

namespace anyshard::cpu::CPU_CAPABILITY {

// `kPlain` is the usual loss, with no cap, entropy or smoothing: its loops test for none of them.
template <class T, bool kPlain>
class LossRow {
  using L = Lanes<T>;
  using Wide = L::Wide;
  using W = Lanes<Wide>;
  using Vec = L::Vec;
  using Pair = L::Pair;
  static constexpr Wide kInfinity = std::numeric_limits<Wide>::infinity();

 public:
  LossRow(const LossRows& rows, int64_t row, int64_t next_row)
      : x_(static_cast<const T*>(rows.logits) + rows.offsets[row]),
        next_(static_cast<const T*>(rows.logits) + rows.offsets[next_row]),
        index_(rows.index + (row * rows.picks)),
        weight_(static_cast<const Wide*>(rows.weight)),
        width_(rows.width),
        picks_(rows.picks),
        start_(rows.start),
        softcap_(static_cast<Wide>(rows.softcap)),
        scale_(static_cast<Wide>(rows.scale)),
        entropy_(rows.entropy),
        skip_ignored_(rows.skip_ignored) {}

  [[gnu::flatten]] void stats(Wide* out) const {
    std::fill_n(out, kStats + picks_, Wide(0));
    if (skip_ignored_ && std::all_of(index_, index_ + picks_, [](int64_t i) { return i < 0; })) {
      out[kSum] = 1;
      return;
    }
    out[kMax] = width_ > 0 ? first(capped(Vec(row_maximum(x_, width_)))) : -kInfinity;
    const Vec shift(out[kMax] == -kInfinity ? 0 : out[kMax]);
    Pair sum{Vec(0), Vec(0)};
    Pair moment = sum;
    Pair weighted = sum;
    Pair weight_sum = sum;
    for_each_step(0, [&](int64_t i, int64_t count) {
      const Pair x = load(x_ + i, count);
      const Pair weight = load_weight(i, count);
      for (int h = 0; h < 2; ++h) {
        const Vec gap = capped(x[h]) - shift;
        const Vec d = gap * Vec(scale_);
        const Vec e = live(Exp<Vec>::of(gap, scale_), h, count);
        sum[h] = sum[h] + e;
        if (entropy()) moment[h] = at::vec::fmadd(e, finite(d), moment[h]);
        if (smoothed()) {
          weighted[h] = at::vec::fmadd(weight[h], live(d, h, count), weighted[h]);
          weight_sum[h] = weight_sum[h] + weight[h];
        }
      }
    });
    out[kSum] = L::total(sum);
    if (entropy()) out[kMoment] = L::total(moment);
    if (smoothed()) {
      out[kWeighted] = L::total(weighted);
      out[kWeightSum] = L::total(weight_sum);
    }
    for_each_pick([&](int64_t j, int64_t c) { out[kStats + j] = first(capped(Vec(x_[c]))); });
  }

  // `extra` is scratch of `width` zeros, and is zeros again afterwards. `out` may be the logits
  // themselves.
  [[gnu::flatten]] void gradient(const Wide* factors, T* out, Wide* extra, bool streams) const {
    const Vec shift(factors[kShift]);
    const Vec of_exp(factors[kOfExp]);
    const Vec of_exp_moment(factors[kOfExpMoment]);
    const Vec of_weight(factors[kOfWeight]);
    const bool dense = std::any_of(factors + kOfExp, factors + kFactors, [](Wide f) { return f; });
    const auto slope = [&](const Vec& u) {
      const Vec tanh = u / Vec(softcap_);
      return Vec(1) - (tanh * tanh);
    };
    const auto dense_part = [&](const Vec& u, const Vec& weight) {
      const Vec d = (u - shift) * Vec(scale_);
      Vec g = Exp<Vec>::of(u - shift, scale_) *
              (entropy() ? at::vec::fmadd(of_exp_moment, finite(d), of_exp) : of_exp);
      return smoothed() ? at::vec::fmadd(of_weight, weight, g) : g;
    };
    // A picked class is computed afresh, so that p - 1 is rounded to half precision only once.
    c10::SmallVector<std::pair<int64_t, T>, 8> picked;
    for_each_pick([&](int64_t j, int64_t c) { extra[c] += factors[kFactors + j]; });
    for_each_pick([&](int64_t, int64_t c) {
      if (extra[c] == 0) return;
      const Vec u = capped(Vec(x_[c]));
      Vec g(std::exchange(extra[c], 0));
      if (dense) g = g + dense_part(u, Vec(smoothed() ? weight_[c] : 0));
      picked.emplace_back(c, static_cast<T>(first(has_cap() ? g * slope(u) : g)));
    });
    if (dense) {
      const int64_t to_line = -reinterpret_cast<uintptr_t>(out) % 64 / sizeof(T);
      for_each_step(std::min(to_line, width_), [&](int64_t i, int64_t count) {
        Pair x = load(x_ + i, count);
        const Pair weight = load_weight(i, count);
        for (int h = 0; h < 2; ++h) {
          const Vec u = capped(x[h]);
          x[h] = dense_part(u, weight[h]);
          if (has_cap()) x[h] = x[h] * slope(u);
        }
        if (count < L::kStep) {
          L::store(out + i, x, count);
        } else {
          streams&& i >= to_line ? L::stream(out + i, x) : L::store(out + i, x);
        }
      });
    } else {
      std::fill_n(out, width_, T(0));
    }
    for (const auto& [c, value] : picked) out[c] = value;
  }

 private:
  [[nodiscard]] bool has_cap() const { return !kPlain && softcap_ != 0; }
  [[nodiscard]] bool entropy() const { return !kPlain && entropy_; }
  [[nodiscard]] bool smoothed() const { return !kPlain && weight_ != nullptr; }

  [[nodiscard]] C10_ALWAYS_INLINE Vec capped(const Vec& x) const {
    return has_cap() ? (x / Vec(softcap_)).tanh() * Vec(softcap_) : x;
  }

  // Fetches the next row meanwhile: the exponentials then hide the memory's latency. The whole
  // steps start at `head`.
  template <class Step>
  C10_ALWAYS_INLINE void for_each_step(int64_t head, Step step) const {
    for (int64_t i = 0; i < head; i += L::kStep) step(i, std::min(L::kStep, head - i));
    int64_t i = head;
    for (const int64_t last = width_ - L::kStep; i <= last; i += L::kStep) {
      for (size_t line = 0; line < L::kStep * sizeof(T); line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(next_ + i) + line, 0, 2);
      }
      step(i, L::kStep);
    }
    if (i < width_) step(i, width_ - i);
  }

  template <class Visit>
  void for_each_pick(Visit visit) const {
    for (int64_t j = 0; j < picks_; ++j) {
      if (index_[j] >= start_ && index_[j] - start_ < width_) visit(j, index_[j] - start_);
    }
  }

  static C10_ALWAYS_INLINE Pair load(const T* from, int64_t count) {
    return count == L::kStep ? L::load(from) : L::load(from, count, *from);
  }

  [[nodiscard]] C10_ALWAYS_INLINE Pair load_weight(int64_t i, int64_t count) const {
    if (!smoothed()) return {Vec(0), Vec(0)};
    return count == L::kStep ? W::load(weight_ + i) : W::load(weight_ + i, count, 0);
  }

  // Zeroes the lanes of half `h` that lie past the row's end.
  static C10_ALWAYS_INLINE Vec live(const Vec& v, int h, int64_t count) {
    if (count == L::kStep) return v;
    return Vec::set(Vec(0), v, std::clamp<int64_t>(count - (h * L::kHalf), 0, L::kHalf));
  }

  // Keeps 0 * -inf out of a product with exp(d), which is 0 long before this bound.
  static C10_ALWAYS_INLINE Vec finite(const Vec& d) { return at::vec::clamp_min(d, Vec(-1e4)); }

  static Wide first(const Vec& v) { return W::scalars({v, v})[0]; }

  const T* x_;
  const T* next_;
  const int64_t* index_;
  const Wide* weight_;
  int64_t width_;
  int64_t picks_;
  int64_t start_;
  Wide softcap_;
  Wide scale_;
  bool entropy_;
  bool skip_ignored_;
};

// Calls visit(row number, LossRow, a value of the logits' type) for each row.
template <class Visit>
void for_each_row(const LossRows& rows, int64_t begin, int64_t end, Visit visit) {
  with_floating_type(rows.dtype, [&]<class T>(T zero) {
    const bool plain = rows.softcap == 0 && !rows.entropy && rows.weight == nullptr;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t next = std::min(row + 1, end - 1);
      plain ? visit(row, LossRow<T, true>(rows, row, next), zero)
            : visit(row, LossRow<T, false>(rows, row, next), zero);
    }
  });
}

inline void row_stats(const LossRows& rows, void* stats, int64_t begin, int64_t end) {
  for_each_row(rows, begin, end, [&]<class T>(int64_t i, const auto& row, T) {
    row.stats(static_cast<at::opmath_type<T>*>(stats) + (i * (kStats + rows.picks)));
  });
}

inline void row_gradient(const LossRows& rows, const void* factors, void* gradient, int64_t begin,
                         int64_t end) {
  std::vector<std::byte> extra(rows.width * sizeof(double));
  for_each_row(rows, begin, end, [&]<class T>(int64_t i, const auto& row, T) {
    using Wide = at::opmath_type<T>;
    row.gradient(static_cast<const Wide*>(factors) + (i * (kFactors + rows.picks)),
                 static_cast<T*>(gradient) + (i * rows.width),
                 reinterpret_cast<Wide*>(extra.data()), rows.streams);
  });
  end_streaming();
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
