// The native kernels of a device other than the CPU. Each runs on the current stream of its
// tensors' device, and none makes the host wait.
#pragma once

#include <ATen/core/TensorBase.h>

#include <array>
#include <optional>

#include "kernels/packed_matrix.h"
#include "kernels/reduction.h"
#include "kernels/row_options.h"

namespace anyshard {

// `values` has the shape of `index`, which is int64. An embedding is a lookup along dim 0 whose
// index is broadcast over the columns.
struct Lookup {
  const at::TensorBase& shard;
  const at::TensorBase& index;
  const at::TensorBase& values;
  int64_t dim = 0;
  int64_t start = 0;
  int64_t skip = -1;
};

// The last stride of `logits` is 1, and the others are contiguous. loss_rows.h has the arithmetic.
struct Rows {
  const at::TensorBase& logits;
  const at::TensorBase& index;
  const at::TensorBase& weight;
  RowOptions options;
};

// What is wanted of each row's totals. The index is contiguous, as are all of their tensors.
struct RowRequest {
  const at::TensorBase& index;
  bool weighted = false;
  RowOptions options;
};

// Contiguous matrices of one shape and dtype. divergence.h has the arithmetic.
struct RowPairs {
  const at::TensorBase& logits;
  const at::TensorBase& target;
  double scale = 1;
};

// The most values of one index that a thread of masked_sorted_add adds up by itself.
constexpr int64_t kStretch = 64;

struct KeyedDraw;

namespace cuda {

void masked_gather(const Lookup& lookup);
// Adds atomically, in float32 or float64.
void masked_scatter_add(const Lookup& lookup);
// Adds in a fixed order, half precision in float32, into a shard of zeros. The index is sorted
// along `dim`, and `order`, which has its strides, says where each entry's value is. `carries` is
// scratch in the wider dtype: the index's shape, with one entry along `dim` for each kStretch.
void masked_sorted_add(const Lookup& lookup, const at::TensorBase& order,
                       const at::TensorBase& carries);
// The index is int64 and contiguous.
void assert_in_range(const at::TensorBase& index, int64_t length, std::optional<int64_t> ignored);

// Between tensors of one shape and dtype.
void copy(const at::TensorBase& to, const at::TensorBase& from);
// `terms` has one vector like `to` for each rank. False for a dtype that is left to the backend.
bool reduce(const at::TensorBase& to, const at::TensorBase& terms, Op op);

void row_stats(const Rows& rows, const at::TensorBase& stats);
void row_totals(const RowRequest& request, const at::TensorBase& stats,
                const std::array<at::TensorBase, kTotals>& totals);
void row_factors(const RowRequest& request, const std::array<at::TensorBase, 4>& kept,
                 const std::array<at::TensorBase, 4>& grads, const at::TensorBase& factors);
// `scratch` has the shape of the index and the dtype of the factors. `gradient` may be the logits.
void row_gradient(const Rows& rows, const at::TensorBase& factors, const at::TensorBase& scratch,
                  const at::TensorBase& gradient);

void keyed_draws(const at::TensorBase& on, const KeyedDraw& draw);

// The tensors from here on are all contiguous. A gradient that is undefined is left out.
void divergence_stats(const RowPairs& rows, const at::TensorBase& stats);
void divergence_gradients(const RowPairs& rows, const at::TensorBase& factors,
                          const at::TensorBase& of_logits, const at::TensorBase& of_target);

// As in moments.h. `scratch` is float64 of (rows, blocks that share a row, 3), and `both` gets the
// means and then the variances. A row of `factors` is mean, scale, shift and other_scale.
void row_moments(const at::TensorBase& x, const at::TensorBase& scratch,
                 const at::TensorBase& both);
void row_affine(const at::TensorBase& x, const at::TensorBase& other, const at::TensorBase& factors,
                const at::TensorBase& result);

// `x` has floats or signed integers. Any number of rows will do: see fingerprint_rows.h.
void fingerprint_rows(const at::TensorBase& x, double least_special, const at::TensorBase& rows);

// In float32 or narrower. `x` starts at a multiple of 16 bytes, and has a few rows.
void unpack(const PackedMatrix& weight, const at::TensorBase& result);
void packed_product(const at::TensorBase& x, const PackedMatrix& weight,
                    const at::TensorBase& result);

}  // namespace cuda

// The kernels as a table of functions. A build without CUDA has none, and a test can supply ones
// that run on host threads.
struct DeviceKernels {
  decltype(&cuda::masked_gather) masked_gather = cuda::masked_gather;
  decltype(&cuda::masked_scatter_add) masked_scatter_add = cuda::masked_scatter_add;
  decltype(&cuda::masked_sorted_add) masked_sorted_add = cuda::masked_sorted_add;
  decltype(&cuda::assert_in_range) assert_in_range = cuda::assert_in_range;
  decltype(&cuda::copy) copy = cuda::copy;
  decltype(&cuda::reduce) reduce = cuda::reduce;
  decltype(&cuda::row_stats) row_stats = cuda::row_stats;
  decltype(&cuda::row_totals) row_totals = cuda::row_totals;
  decltype(&cuda::row_factors) row_factors = cuda::row_factors;
  decltype(&cuda::row_gradient) row_gradient = cuda::row_gradient;
  decltype(&cuda::keyed_draws) keyed_draws = cuda::keyed_draws;
  decltype(&cuda::divergence_stats) divergence_stats = cuda::divergence_stats;
  decltype(&cuda::divergence_gradients) divergence_gradients = cuda::divergence_gradients;
  decltype(&cuda::row_moments) row_moments = cuda::row_moments;
  decltype(&cuda::row_affine) row_affine = cuda::row_affine;
  decltype(&cuda::fingerprint_rows) fingerprint_rows = cuda::fingerprint_rows;
  decltype(&cuda::unpack) unpack = cuda::unpack;
  decltype(&cuda::packed_product) packed_product = cuda::packed_product;
};

}  // namespace anyshard
