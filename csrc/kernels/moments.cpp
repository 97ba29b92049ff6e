#include "kernels/moments.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <numeric>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

// Shorter stretches of a row are not worth a loop of their own.
constexpr int64_t kLeastStretch = 16;
// A block stays in the first cache between its two passes, and is short enough to sum in float32.
constexpr int64_t kMomentBlock = 1024;

bool has_long_rows(const at::Tensor& x) { return has_cpu_kernels(x) && x.size(2) >= kLeastStretch; }

// Calls visit(row, offset) for each stretch of consecutive elements. A row stays with one thread.
template <class Visit>
void for_each_row_stretch(const at::Tensor& x, const Visit& visit) {
  const int64_t grain = ceil_div(kParallelGrain, std::max<int64_t>(x.size(0) * x.size(2), 1));
  at::parallel_for(0, x.size(1), grain, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      for (int64_t i = 0; i < x.size(0); ++i) visit(row, ((i * x.size(1)) + row) * x.size(2));
    }
  });
}

// Independent sums, which the compiler can keep in vector registers.
template <class T, class Term>
T sum_in_lanes(const T* values, int64_t count, Term term) {
  constexpr int64_t kLanes = 32;
  std::array<T, kLanes> lanes{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += term(values[i + lane]);
  }
  for (; i < count; ++i) lanes[i % kLanes] += term(values[i]);
  return std::reduce(lanes.begin(), lanes.end());
}

template <class T>
void row_moments_cpu(const at::Tensor& x, double* means, double* variances) {
  const T* all = x.const_data_ptr<T>();
  const int64_t length = x.size(2);
  std::vector<double> counts(x.size(1));
  for_each_row_stretch(x, [&](int64_t row, int64_t offset) {
    for (int64_t done = 0; done < length; done += kMomentBlock) {
      const T* block = all + offset + done;
      const int64_t count = std::min(kMomentBlock, length - done);
      // A second pass corrects the rounding of the first one's mean, which would swamp a small
      // variance.
      const T rough = sum_in_lanes(block, count, [](T v) { return v; }) / static_cast<T>(count);
      const double rest = sum_in_lanes(block, count, [rough](T v) { return v - rough; });
      const T rough_squares =
          sum_in_lanes(block, count, [rough](T v) { return (v - rough) * (v - rough); });
      const double off = std::isfinite(rest) ? rest / static_cast<double>(count) : 0;
      const double mean = rough + off;
      const double squares = std::max(rough_squares - (rest * off), 0.0);
      const double share = static_cast<double>(count) / (counts[row] += static_cast<double>(count));
      const double gap = mean - means[row];
      means[row] += gap * share;
      variances[row] =
          ((1 - share) * (variances[row] + (gap * gap * share))) + (squares / counts[row]);
    }
  });
}

template <class T>
void row_affine_cpu(const at::Tensor& x, const at::Tensor& other, const at::Tensor& factors,
                    const at::Tensor& result) {
  const int64_t length = x.size(2);
  T* all = result.mutable_data_ptr<T>();
  for_each_row_stretch(x, [&](int64_t row, int64_t offset) {
    const T* own = factors.const_data_ptr<T>() + (4 * row);
    const auto [mean, scale, shift, other_scale] = std::array{own[0], own[1], own[2], own[3]};
    const T* in = x.const_data_ptr<T>() + offset;
    const T* added = other.defined() ? other.const_data_ptr<T>() + offset : nullptr;
    T* __restrict out = all + offset;
    if (added != nullptr) {
      for (int64_t i = 0; i < length; ++i)
        out[i] = ((in[i] - mean) * scale) + shift + (added[i] * other_scale);
    } else {
      for (int64_t i = 0; i < length; ++i) out[i] = ((in[i] - mean) * scale) + shift;
    }
  });
}

}  // namespace

std::pair<at::Tensor, at::Tensor> row_moments(const at::Tensor& x) {
  const at::Tensor both = at::zeros({2, x.size(1)}, x.options().dtype(at::kDouble));
  if (x.numel() == 0) return {both[0], both[1]};
  if (const DeviceKernels* device = device_kernels(x)) {
    // Enough blocks to fill a GPU, as long as each has a fair share.
    constexpr int64_t kBlocks = 1024, kLeastShare = 4096;
    const int64_t parts =
        std::min(ceil_div(kBlocks, x.size(1)), ceil_div(x.size(0) * x.size(2), kLeastShare));
    device->row_moments(materialized(x).contiguous(), both.new_empty({x.size(1), parts, 3}), both);
    return {both[0], both[1]};
  }
  if (!has_long_rows(x)) {
    const auto [variance, mean] = at::var_mean(x, at::IntArrayRef{0, 2}, /*unbiased=*/false);
    return {mean.to(at::kDouble), variance.to(at::kDouble)};
  }
  auto* first = both.mutable_data_ptr<double>();
  const auto kernel =
      x.scalar_type() == at::kFloat ? row_moments_cpu<float> : row_moments_cpu<double>;
  kernel(materialized(x).contiguous(), first, first + x.size(1));
  return {both[0], both[1]};
}

at::Tensor row_affine(const at::Tensor& x, const RowAffine& affine) {
  const DeviceKernels* device = device_kernels(x);
  if (!has_long_rows(x) && device == nullptr) {
    const auto by_row = [](const at::Tensor& vector) { return vector.unsqueeze(1); };
    const at::Tensor y =
        at::addcmul(by_row(affine.shift), x - by_row(affine.mean), by_row(affine.scale));
    return affine.other.defined() ? y.addcmul_(affine.other, by_row(affine.other_scale)) : y;
  }
  at::Tensor result = new_output(x.sizes(), x.scalar_type(), x.device());
  const at::Tensor values = materialized(x).contiguous();
  const bool adds = affine.other.defined();
  const at::Tensor other = adds ? materialized(affine.other).contiguous() : at::Tensor();
  const at::Tensor factors = at::stack(
      {affine.mean, affine.scale, affine.shift, adds ? affine.other_scale : affine.scale}, 1);
  if (device != nullptr) {
    device->row_affine(values, other, factors, result);
  } else if (x.scalar_type() == at::kFloat) {
    row_affine_cpu<float>(values, other, factors, result);
  } else {
    row_affine_cpu<double>(values, other, factors, result);
  }
  return result;
}

}  // namespace anyshard
