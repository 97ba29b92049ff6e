// The hot loops that are compiled once for each set of vector instructions. They take raw pointers
// and start no threads, which keeps torch's large headers out of those three compilations.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>

#include "kernels/checksum.h"
#include "kernels/packed_matrix.h"
#include "kernels/reduction.h"
#include "kernels/row_options.h"

namespace anyshard::cpu {

// Rows of logits, and what is asked of them. kernels/loss_rows.h defines the arithmetic.
struct LossRows {
  c10::ScalarType dtype;
  const void* logits;
  const int64_t* offsets;  // of each row, in elements
  int64_t width;
  const int64_t* index;  // `picks` a row
  int64_t picks;
  int64_t start;
  const void* weight;  // `width` class weights; null without smoothing
  double softcap;      // 0 for none
  double scale;
  bool entropy;
  bool skip_ignored;
  bool streams;  // whether the gradient is written past the cache
};

// Two contiguous matrices of logits. kernels/divergence.h defines the arithmetic.
struct DivergenceRows {
  c10::ScalarType dtype;
  const void* logits;
  const void* target;
  int64_t width;
  double scale;
};

// Where a line of indices points: its i-th to i * step + (index - start) * stride bytes into the
// line's part of the shard, if index - start is below `length`.
struct ShardLine {
  uint64_t step;
  uint64_t stride;
  uint64_t start;
  uint64_t length;
};

// Gathers `count` elements, zero for another rank's index, and returns whether one is negative.
using GatherLine = bool (*)(std::byte* to, uintptr_t from, const int64_t* index, int64_t count,
                            const ShardLine& line);

// Of a block of floats: weighted sums of them, and the sum of their squares, after they have been
// divided by 2 to the `exponent`. Special values are left out, and hashed with their places.
struct Projection {
  static constexpr int64_t kLanes = 8;
  static constexpr int64_t kBlock = 1024;

  std::array<double, kLanes> lanes{};
  double squares = 0;
  int exponent = 0;
  uint32_t specials = 0;

  // A pseudo-random weight of either sign, from 0.5 to 1.5. With weights of only +1 and -1, small
  // whole numbers would often cancel.
  static double weight(uint64_t index) {
    const uint64_t bits = mixed(mixed(index, 1), 2);
    return (0.5 + (static_cast<double>(bits >> 44) * 0x1p-20)) * ((bits & 0x100) != 0 ? 1 : -1);
  }

  // Whether no square has overflowed or underflowed, and their sum is below `most`.
  [[nodiscard]] bool is_in_range(double most) const {
    if (squares == 0) return std::ranges::all_of(lanes, [](double lane) { return lane == 0; });
    return squares > 1e-30 && squares < std::min(most, 1e30);
  }
};

// A few rows of floats times the transpose of a weight. Each row of `x` is `padded` long.
struct FewRows {
  c10::ScalarType dtype;
  const void* weight;
  int64_t stride;  // between its rows, in elements
  int64_t width;
  const float* x;
  int64_t padded;
  int64_t inputs;
  float* out;
  int64_t outputs;
  bool is_passing;  // whether the weight is fetched past the larger caches
};

// One head's attention for one query. `query` and `out` are padded as the rows of FewRows are.
struct OneQuery {
  c10::ScalarType dtype;
  const float* query;
  const void* keys;
  int64_t key_stride;
  int64_t key_width;
  const void* values;
  int64_t value_stride;
  int64_t value_width;
  int64_t length;
  float scale;
  float* scores;  // holds the additive mask, and is overwritten
  float* out;
  const int64_t* slots;  // where each key and value is, or null if they lie in order
};

// Rows from `widen_for_packed` times the transpose of a weight.
struct PackedProduct {
  PackedMatrix weight;
  const float* x;
  int64_t inputs;
  float* out;
  bool is_passing;
};

constexpr int64_t kPackedAhead = 4096;  // bytes that a product prefetches

// The scales and zeros of this many rows are widened at a time, in scratch of so many floats.
constexpr int64_t kPackedRows = 16;
constexpr int64_t scratch_for(const PackedMatrix& matrix) {
  return 2 * ((kPackedRows * matrix.groups) + kPackedStep);
}

struct VectorKernels {
  const char* name;
  // Null where the op is not defined for the dtype.
  ReduceKernel (*reduce)(c10::ScalarType dtype, Op op);
  void (*row_stats)(const LossRows& rows, void* stats, int64_t begin, int64_t end);
  void (*row_gradient)(const LossRows& rows, const void* factors, void* gradient, int64_t begin,
                       int64_t end);
  void (*divergence_stats)(const DivergenceRows& rows, void* stats, int64_t begin, int64_t end);
  void (*divergence_gradients)(const DivergenceRows& rows, const void* factors, void* of_logits,
                               void* of_target, int64_t begin, int64_t end);
  // The positions of the `k` greatest of `width` values, ascending. 0 < k <= width.
  void (*top_indices)(c10::ScalarType dtype, const void* row, int64_t width, int64_t k,
                      int64_t* out);
  // `within_row` promises a step of 0 and a stride of one element.
  GatherLine (*gather_line)(int64_t item_size, bool within_row);
  // Of at most kBlock elements. `table` is 0 or 1, and picks their weights.
  Projection (*project)(c10::ScalarType dtype, const void* block, int64_t count, int64_t table);
  // For the weight's rows from `begin` to `end`.
  void (*multiply_few_rows)(const FewRows& job, int64_t begin, int64_t end);
  void (*attend_one_query)(const OneQuery& job);
  // Gives the input as floats, in the order in which a product with this code reads them.
  void (*widen_for_packed)(Code code, c10::ScalarType dtype, const void* x, int64_t count,
                           float* to);
  void (*multiply_packed)(const PackedProduct& job, float* scratch, int64_t begin, int64_t end);
  void (*unpack_rows)(const PackedMatrix& matrix, float* out, float* scratch, int64_t begin,
                      int64_t end);
};

namespace DEFAULT {
VectorKernels vector_kernels();
}
namespace AVX2 {
VectorKernels vector_kernels();
}
namespace AVX512 {
VectorKernels vector_kernels();
}

}  // namespace anyshard::cpu
