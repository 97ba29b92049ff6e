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

// The products of kInputs rows of `x` with kStreams rows of the weight, which are `apart` rows from
// each other.
template <class T, int kInputs, int kStreams>
C10_ALWAYS_INLINE void multiply_rows(const FewRows& job, int64_t input, int64_t row,
                                     int64_t apart) {
  using L = Lanes<T>;
  constexpr int64_t kAhead = 1024, kCacheLine = 64;  // bytes
  const T* weight = static_cast<const T*>(job.weight) + (row * job.stride);
  const float* x = job.x + (input * job.padded);
  std::array<std::array<Floats, kStreams>, kInputs> sums;
  for (auto& each : sums) each.fill(0);
  const auto add = [&](int stream, int64_t at, const typename L::Pair& w) {
    for (int i = 0; i < kInputs; ++i) {
      const auto [low, high] = Lanes<float>::load(x + (i * job.padded) + at);
      sums[i][stream] = at::vec::fmadd(w[1], high, at::vec::fmadd(w[0], low, sums[i][stream]));
    }
  };
  int64_t at = 0;
  for (; at + L::kStep <= job.width; at += L::kStep) {
    for (int s = 0; s < kStreams; ++s) {
      const T* from = weight + (s * apart * job.stride) + at;
      for (size_t line = 0; line < L::kStep * sizeof(T); line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(from) + kAhead + line);
      }
      add(s, at, L::load(from));
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    const int64_t column = row + (s * apart);
    if (at < job.width) add(s, at, L::load(weight + (s * apart * job.stride) + at, job.width - at, 0));
    for (int i = 0; i < kInputs; ++i) job.out[((input + i) * job.outputs) + column] = sum_of_lanes(sums[i][s]);
  }
}

// A core reads memory faster in several streams than in one. So the rows are taken from four
// distant parts of the weight at a time.
inline void multiply_few_rows(const FewRows& job, int64_t begin, int64_t end) {
  with_narrow_type(job.dtype, [&]<class T>(T) {
    constexpr int kStreams = 4;
    const int64_t apart = (end - begin) / kStreams;
    for (int64_t row = begin; row < begin + apart; ++row) {
      int64_t input = 0;
      for (; input + 2 <= job.inputs; input += 2) multiply_rows<T, 2, kStreams>(job, input, row, apart);
      if (input < job.inputs) multiply_rows<T, 1, kStreams>(job, input, row, apart);
    }
    for (int64_t row = begin + (kStreams * apart); row < end; ++row) {
      for (int64_t input = 0; input < job.inputs; ++input) multiply_rows<T, 1, 1>(job, input, row, 0);
    }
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
    float most = kMasked;
    for (int64_t s = 0; s < job.length; ++s) {
      if (scores[s] == kMasked) continue;
      const T* key = static_cast<const T*>(job.keys) + (s * job.key_stride);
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
    const float total = at::vec::reduce_all<float>([](Floats a, Floats b) { return a + b; }, scores, job.length);
    for (int64_t at = 0; at < job.value_width; at += kStep) {
      Lanes<float>::Pair sum{Floats(0), Floats(0)};
      for (int64_t s = 0; s < job.length; ++s) {
        if (scores[s] == 0) continue;
        const T* value = static_cast<const T*>(job.values) + (s * job.value_stride);
        const auto [low, high] = load_up_to(value + at, job.value_width - at);
        sum = {at::vec::fmadd(low, Floats(scores[s]), sum[0]), at::vec::fmadd(high, Floats(scores[s]), sum[1])};
      }
      Lanes<float>::store(job.out + at, {sum[0] / Floats(total), sum[1] / Floats(total)});
    }
  });
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
