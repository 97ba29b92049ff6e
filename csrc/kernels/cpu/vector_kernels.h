// The hot loops that are compiled once for each set of vector instructions. They take raw pointers
// and start no threads, which keeps torch's large headers out of those three compilations.
#pragma once

#include <c10/core/ScalarType.h>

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
