// Unpacks quantized weights in registers, and multiplies by them there.
#pragma once

#include <c10/util/Float8_e4m3fn.h>

#include "kernels/cpu/decoding_cpu.h"

namespace anyshard::cpu::CPU_CAPABILITY {

constexpr int kFloats = Floats::size();
constexpr int kStepVectors = kPackedStep / kFloats;
using StepWeights = std::array<Floats, kStepVectors>;

// A step's 4-bit codes are four words. They are quickest to unpack with each lane shifting the word
// that a broadcast gives it, which yields this order. A product puts its inputs in the same order.
constexpr int shuffled(int place) { return (place % 4 * 8) + (place / 4); }

// E4M3's bits, moved into a float16, are its value over this. The scales make up for it.
constexpr float kFloat8Factor = 256;

// NormalFloat4 stands for every code that has a table.
template <Code kCode, bool kZeros, bool kInOrder>
class Unpacker {
 public:
  static constexpr int64_t kBytes = kPackedStep / codes_per_byte(kCode);
  static constexpr bool kHasZeros = kZeros;

  explicit Unpacker(Code code) : table_(values_of(code)) {}

  // `offset` points to `-zero * scale`.
  C10_ALWAYS_INLINE StepWeights operator()(const uint8_t* codes, float scale,
                                           const float* offset) const {
    const auto scaled = [&](Floats x) {
      return kHasZeros ? at::vec::fmadd(x, Floats(scale), Floats(*offset)) : x * Floats(scale);
    };
    StepWeights w;
#ifdef CPU_CAPABILITY_AVX512
    if constexpr (kCode >= Code::Int4) {
      const __m512 table = scaled(Floats::loadu(table_.data()));
      for (int v = 0; v < kStepVectors; ++v) w[v] = _mm512_permutexvar_ps(nibbles(codes, v), table);
      return w;
    }
#endif
    for (int v = 0; v < kStepVectors; ++v) w[v] = scaled(values(codes, v));
    return w;
  }

  // Those of a step's v-th vector of codes.
  C10_ALWAYS_INLINE Floats values(const uint8_t* codes, int v) const {
    [[maybe_unused]] constexpr int16_t kHalfBits = ~0x4000;  // all but the sign's second copy
#ifdef CPU_CAPABILITY_AVX512
    if constexpr (kCode >= Code::Int4) {
      return _mm512_permutexvar_ps(nibbles(codes, v), Floats::loadu(table_.data()));
    }
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes) + v);
    if constexpr (kCode == Code::Int8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
    const __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    return _mm512_cvtph_ps(bits & _mm256_set1_epi16(kHalfBits));
#elif defined(CPU_CAPABILITY_AVX2)
    if constexpr (kCode >= Code::Int4) {
      const auto places = __v8si(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) + (v * kFloats);
      const __v8si shifts = kInOrder ? places % 8 * 4 : places / 4 * 4;
      __m256i words =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
      if (kCode == Code::Int4) words ^= _mm256_set1_epi8(static_cast<char>(0x88));  // now signed
      if (kInOrder) words = _mm256_permutevar8x32_epi32(words, _mm256_set1_epi32(v));
      const __m256i on_top = _mm256_sllv_epi32(words, __m256i(28 - shifts));
      if (kCode == Code::Int4) return _mm256_cvtepi32_ps(_mm256_srai_epi32(on_top, 28));
      const __m256i index = _mm256_srli_epi32(on_top, 28);
      return _mm256_blendv_ps(_mm256_permutevar8x32_ps(Floats::loadu(table_.data()), index),
                              _mm256_permutevar8x32_ps(Floats::loadu(table_.data() + 8), index),
                              _mm256_castsi256_ps(on_top));
    }
    const __m128i bytes = _mm_loadu_si64(codes + (v * kFloats));
    if constexpr (kCode == Code::Int8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    const __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7);
    return _mm256_cvtph_ps(bits & _mm_set1_epi16(kHalfBits));
#else
    std::array<float, kFloats> found{};
    for (int lane = 0; lane < kFloats; ++lane) {
      const int place = (v * kFloats) + lane;
      if constexpr (kCode >= Code::Int4) {
        const int at = kInOrder ? place : shuffled(place);
        found[lane] = table_[(codes[at / 2] >> (at % 2 * 4)) & 15];
      } else if constexpr (kCode == Code::Int8) {
        found[lane] = static_cast<int8_t>(codes[place]);
      } else {
        const c10::Float8_e4m3fn value(codes[place], c10::Float8_e4m3fn::from_bits());
        found[lane] = static_cast<float>(value) / kFloat8Factor;
      }
    }
    return Floats::loadu(found.data());
#endif
  }

 private:
#ifdef CPU_CAPABILITY_AVX512
  // Each lane has a code in its lowest bits.
  static C10_ALWAYS_INLINE __m512i nibbles(const uint8_t* codes, int v) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const auto places = __v16si(lanes) + (v * kFloats);
    const __m512i words =
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    return kInOrder ? _mm512_srlv_epi32(_mm512_permutexvar_epi32(__m512i(places / 8), words),
                                        __m512i(places % 8 * 4))
                    : _mm512_srlv_epi32(words, __m512i(places / 4 * 4));
  }
#endif

  CodeTable table_;
};

template <bool kInOrder, class Visit>
void with_unpacker(const PackedMatrix& matrix, Visit visit) {
  using enum Code;
  const Code code = matrix.code;
  if (matrix.zeros) {
    return code == Int8 ? visit(Unpacker<Int8, true, kInOrder>(code))
                        : visit(Unpacker<Int4, true, kInOrder>(code));
  }
  if (code == Int8) return visit(Unpacker<Int8, false, kInOrder>(code));
  if (code == Float8) return visit(Unpacker<Float8, false, kInOrder>(code));
#ifdef CPU_CAPABILITY_AVX2
  if (code == Int4) return visit(Unpacker<Int4, false, kInOrder>(code));
#endif
  return visit(Unpacker<NormalFloat4, false, kInOrder>(code));
}

inline void widen_floats(c10::ScalarType dtype, const void* from, int64_t first, int64_t count,
                         float* to) {
  with_narrow_type(dtype, [&]<class T>(T) {
    const T* values = static_cast<const T*>(from) + first;
    for (int64_t at = 0; at < count; at += Lanes<T>::kStep)
      Lanes<float>::store(to + at, load_up_to(values + at, count - at));
  });
}

inline void widen_for_packed(Code code, c10::ScalarType dtype, const void* x, int64_t count,
                             float* to) {
  widen_floats(dtype, x, 0, count, to);
  for (int64_t at = 0; at < count && codes_per_byte(code) == 2; at += kPackedStep) {
    std::array<float, kPackedStep> step;  // NOLINT(*-member-init)
    std::memcpy(step.data(), to + at, sizeof(step));
#pragma GCC unroll 32
    for (int place = 0; place < kPackedStep; ++place) to[at + place] = step[shuffled(place)];
  }
}

// Calls `visit(first row, end, scales, offsets)` for each kPackedRows rows, with those as floats.
template <class Visit>
C10_ALWAYS_INLINE void in_stretches(const PackedMatrix& matrix, float* scratch, int64_t begin,
                                    int64_t end, Visit visit) {
  float* offsets = scratch + (scratch_for(matrix) / 2);
  for (int64_t row = begin; row < end; row += kPackedRows) {
    const int64_t last = std::min(row + kPackedRows, end);
    const int64_t first = row * matrix.groups, count = (last - row) * matrix.groups;
    const auto size = static_cast<int64_t>(c10::elementSize(matrix.scale_dtype));
    for (int64_t at = 0; at < count * size; at += 64)
      __builtin_prefetch(static_cast<const char*>(matrix.scales) + ((first + count) * size) + at);
    widen_floats(matrix.scale_dtype, matrix.scales, first, count, scratch);
    if (matrix.code == Code::Float8) {
      for (int64_t i = 0; i < count; ++i) scratch[i] *= kFloat8Factor;
    }
    if (const int8_t* zeros = matrix.zeros) {
      for (int64_t i = 0; i < count; ++i) offsets[i] = -scratch[i] * zeros[first + i];
    }
    visit(row, last, scratch, offsets);
  }
}

inline void unpack_rows(const PackedMatrix& matrix, float* out, float* scratch, int64_t begin,
                        int64_t end) {
  with_unpacker<true>(matrix, [&]<class Unpack>(const Unpack& unpack) {
    const int64_t steps = matrix.width / kPackedStep, in_group = matrix.group / kPackedStep;
    const auto visit = [&](int64_t row, int64_t last, const float* scales, const float* offsets) {
      for (int64_t group = 0; row < last; ++row) {
        for (int64_t step = 0; step < steps; ++group) {
          for (const int64_t stop = std::min(step + in_group, steps); step < stop; ++step) {
            const int64_t at = (row * steps) + step;
            const StepWeights w =
                unpack(matrix.codes + (at * Unpack::kBytes), scales[group], offsets + group);
            for (int v = 0; v < kStepVectors; ++v)
              w[v].store(out + (at * kPackedStep) + (v * kFloats));
          }
        }
      }
    };
    in_stretches(matrix, scratch, begin, end, visit);
  });
}

// The sums of each one's lanes. Taken together, they need a third of the shuffles.
C10_ALWAYS_INLINE void store_sums(const std::array<Floats, 4>& x, float* to) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#ifdef CPU_CAPABILITY_AVX512
  const auto halved = [](__m512 v) {
    return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
  };
#else
  const auto halved = [](__m256 v) { return v; };
#endif
  const auto paired = [](__m256 a, __m256 b) {
    return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  };
  const __m256 all = paired(paired(halved(x[0]), halved(x[2])), paired(halved(x[1]), halved(x[3])));
  _mm_storeu_ps(to, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#else
  for (int i = 0; i < 4; ++i) to[i] = sum_of_lanes(x[i]);
#endif
}

// The products of kRows rows of the weight with kInputs rows of `x`. Each weight is unpacked once.
template <int kRows, int kInputs, bool kPassing, class Unpack>
C10_ALWAYS_INLINE void multiply_block(const PackedProduct& job, const Unpack& unpack, int64_t row,
                                      int64_t input, const float* scales, const float* offsets) {
  const int64_t width = job.weight.width, groups = job.weight.groups;
  const int64_t steps = width / kPackedStep, in_group = job.weight.group / kPackedStep;
  const int64_t stride = steps * Unpack::kBytes;
  const uint8_t* codes = job.weight.codes + (row * stride);
  const uint8_t* ahead = codes + std::max(kPackedAhead, kRows * stride);
  const float* x = job.x + (input * width);
  std::array<std::array<Floats, kRows>, kInputs> sums;
  for (auto& each : sums) each.fill(Floats(0));
  for (int64_t step = 0, left = in_group; step < steps; ++step) {
    for (int64_t line = 0; line < kRows * Unpack::kBytes; line += 64)
      __builtin_prefetch(ahead + line, 0, kPassing ? 0 : 3);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      // Scaling the sum, and not each weight, also shortens the chain of additions.
      if constexpr (kInputs == 1 && !Unpack::kHasZeros) {
        Floats sum = unpack.values(codes + (r * stride), 0) * Floats::loadu(x);
        for (int v = 1; v < kStepVectors; ++v) {
          sum = at::vec::fmadd(unpack.values(codes + (r * stride), v),
                               Floats::loadu(x + (v * kFloats)), sum);
        }
        sums[0][r] = at::vec::fmadd(sum, Floats(scales[r * groups]), sums[0][r]);
        continue;
      }
      const StepWeights w =
          unpack(codes + (r * stride), scales[r * groups], offsets + (r * groups));
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        for (int v = 0; v < kStepVectors; ++v) {
          const Floats given = Floats::loadu(x + (i * width) + (v * kFloats));
          sums[i][r] = at::vec::fmadd(w[v], given, sums[i][r]);
        }
      }
    }
    codes += Unpack::kBytes, ahead += kRows * Unpack::kBytes, x += kPackedStep;
    if (--left == 0) left = in_group, ++scales, ++offsets;
  }
#pragma GCC unroll 4
  for (int i = 0; i < kInputs; ++i) {
    float* out = job.out + ((input + i) * job.weight.rows) + row;
    if constexpr (kRows == 4) {
      store_sums(sums[i], out);
    } else {
      for (int r = 0; r < kRows; ++r) out[r] = sum_of_lanes(sums[i][r]);
    }
  }
}

inline void multiply_packed(const PackedProduct& job, float* scratch, int64_t begin, int64_t end) {
  constexpr int kBeside = kFloats == 16 ? 4 : 2;  // the rows that fit the registers beside 4 inputs
  const int64_t groups = job.weight.groups;
  with_unpacker<false>(job.weight, [&](const auto& unpack) {
    const auto visit = [&](int64_t first, int64_t last, const float* scales, const float* offsets) {
      const auto over = [&]<int kRows, int kInputs, bool kPassing = false>(int64_t row,
                                                                           int64_t input) {
        for (; row + kRows <= last; row += kRows) {
          const int64_t at = (row - first) * groups;
          multiply_block<kRows, kInputs, kPassing>(job, unpack, row, input, scales + at,
                                                   offsets + at);
        }
        return row;
      };
      int64_t input = 0;
      for (; input + 4 <= job.inputs; input += 4) {
        const int64_t rest = over.template operator()<kBeside, 4>(first, input);
        for (int i = 0; i < 4; ++i) over.template operator()<1, 1>(rest, input + i);
      }
      for (; input < job.inputs; ++input) {
        const int64_t rest = job.is_passing && job.inputs == 1
                                 ? over.template operator()<4, 1, true>(first, input)
                                 : over.template operator()<4, 1>(first, input);
        over.template operator()<1, 1>(rest, input);
      }
    };
    in_stretches(job.weight, scratch, begin, end, visit);
  });
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
