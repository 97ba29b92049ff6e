// The two loops of decoding, which are bound by reading the weights and the cache.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/cpu/lanes.h"
#include "kernels/cpu/vector_kernels.h"

namespace anyshard::cpu::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;

inline float sum_of_lanes(Floats x) {
  return at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return a + b; }, x);
}

// Calls `visit` with a zero of the type, which is float32 or narrower.
template <class Visit>
void with_narrow_type(c10::ScalarType dtype, Visit visit) {
  if (dtype == c10::kFloat) visit(0.0F);
  if (dtype == c10::kBFloat16) visit(c10::BFloat16(0));
  if (dtype == c10::kHalf) visit(c10::Half(0));
}

// The products of one row of the weight with kInputs rows of `x`, from the row `input` on.
template <class T, int kInputs, bool kPassing>
C10_ALWAYS_INLINE void multiply_row(const FewRows& job, int64_t row, int64_t input) {
  using L = Lanes<T>;
  constexpr size_t kAhead = 3584, kCacheLine = 64;  // bytes
  const T* weight = static_cast<const T*>(job.weight) + (row * job.stride);
  const float* x = job.x + (input * job.padded);
  std::array<Lanes<float>::Pair, kInputs> sums;
  sums.fill({Floats(0), Floats(0)});
  const auto add = [&](int64_t at, const typename L::Pair& w) {
    for (int i = 0; i < kInputs; ++i) {
      const auto [low, high] = Lanes<float>::load(x + (i * job.padded) + at);
      sums[i] = {at::vec::fmadd(w[0], low, sums[i][0]), at::vec::fmadd(w[1], high, sums[i][1])};
    }
  };
  int64_t at = 0;
  for (; at + L::kStep <= job.width; at += L::kStep) {
    for (size_t line = 0; line < L::kStep * sizeof(T); line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(weight + at) + kAhead + line, 0,
                         kPassing ? 0 : 3);
    }
    add(at, L::load(weight + at));
  }
  if (at < job.width) add(at, L::load(weight + at, job.width - at, 0));
  for (int i = 0; i < kInputs; ++i) {
    job.out[((input + i) * job.outputs) + row] = sum_of_lanes(sums[i][0] + sums[i][1]);
  }
}

template <class T, bool kPassing>
void multiply_rows(const FewRows& job, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    int64_t input = 0;
    for (; input + 4 <= job.inputs; input += 4) multiply_row<T, 4, kPassing>(job, row, input);
    for (; input < job.inputs; ++input) multiply_row<T, 1, kPassing>(job, row, input);
  }
}

inline void multiply_few_rows(const FewRows& job, int64_t begin, int64_t end) {
  with_narrow_type(job.dtype, [&]<class T>(T) {
    (job.is_passing ? multiply_rows<T, true> : multiply_rows<T, false>)(job, begin, end);
  });
}

template <class T>
C10_ALWAYS_INLINE typename Lanes<T>::Pair load_up_to(const T* from, int64_t left) {
  return left >= Lanes<T>::kStep ? Lanes<T>::load(from) : Lanes<T>::load(from, left, 0);
}

inline void attend_one_query(const OneQuery& job) {
  with_narrow_type(job.dtype, [&]<class T>(T) {
    constexpr float kMasked = -std::numeric_limits<float>::infinity();
    constexpr int64_t kStep = Lanes<T>::kStep;
    float* scores = job.scores;
    const auto slot = [&](int64_t s) { return job.slots ? job.slots[s] : s; };
    float most = kMasked;
    for (int64_t s = 0; s < job.length; ++s) {
      if (scores[s] == kMasked) continue;
      const T* key = static_cast<const T*>(job.keys) + (slot(s) * job.key_stride);
      Floats sum(0);
      for (int64_t at = 0; at < job.key_width; at += kStep) {
        const auto [low, high] = load_up_to(key + at, job.key_width - at);
        const auto query = Lanes<float>::load(job.query + at);
        sum = at::vec::fmadd(high, query[1], at::vec::fmadd(low, query[0], sum));
      }
      scores[s] += sum_of_lanes(sum) * job.scale;
      most = scores[s] > most || std::isnan(scores[s]) ? scores[s] : most;
    }
    // As in torch, a query that may see nothing gives zeros.
    std::fill_n(job.out, job.value_width, 0.0F);
    if (most == kMasked) return;
    at::vec::map([most](Floats x) { return (x - Floats(most)).exp(); }, scores, scores, job.length);
    const float total =
        at::vec::reduce_all<float>([](Floats a, Floats b) { return a + b; }, scores, job.length);
    for (int64_t at = 0; at < job.value_width; at += kStep) {
      Lanes<float>::Pair sum{Floats(0), Floats(0)};
      for (int64_t s = 0; s < job.length; ++s) {
        if (scores[s] == 0) continue;
        const T* value = static_cast<const T*>(job.values) + (slot(s) * job.value_stride);
        const auto [low, high] = load_up_to(value + at, job.value_width - at);
        sum = {at::vec::fmadd(low, Floats(scores[s]), sum[0]),
               at::vec::fmadd(high, Floats(scores[s]), sum[1])};
      }
      Lanes<float>::store(job.out + at, {sum[0] / Floats(total), sum[1] / Floats(total)});
    }
  });
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
