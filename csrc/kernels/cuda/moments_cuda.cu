// A normalisation's passes over (batch, rows, elements). kernels/moments.h defines them.
#include "kernels/cuda/block_sums.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

// The count, the mean, and the sum of the squared distances from it.
using Moments = std::array<double, 3>;

struct Pooled {
  ANYSHARD_DEVICE Moments operator()(const Moments& a, const Moments& b) const {
    if (a[0] == 0 || b[0] == 0) return a[0] == 0 ? b : a;
    const double count = a[0] + b[0];
    const double share = b[0] / count;
    const double gap = b[1] - a[1];
    return {count, a[1] + (gap * share), a[2] + b[2] + (gap * gap * a[0] * share)};
  }
};

// A row is shared among `parts` blocks, since there may be only a few long ones.
template <class T>
struct PartMoments {
  using Shared = std::array<Moments, kWarps>;

  const T* values;
  int64_t batch, rows, length, parts;
  Moments* of_parts;

  ANYSHARD_DEVICE void operator()(int64_t item, const ThreadBlock& block, Shared& of_warps) const {
    const int64_t row = item / parts;
    const int64_t first = (item % parts * kThreads) + block.thread();
    const int64_t step = parts * kThreads;
    const int64_t whole_steps = step / length, rest = step % length;
    // Sum the distances from the thread's first element, so that a large mean does not swamp a
    // small variance.
    double count = 0, origin = 0, sum = 0, squares = 0;
    for (int64_t i = first / length, j = first % length; i < batch; ++count) {
      const double x = values[(((i * rows) + row) * length) + j];
      if (count == 0) origin = x;
      sum += x - origin;
      squares += (x - origin) * (x - origin);
      const bool wraps = j + rest >= length;
      i += whole_steps + (wraps ? 1 : 0);
      j += rest - (wraps ? length : 0);
    }
    const double off = count > 0 ? sum / count : 0;
    const Moments own{count, origin + off, squares - (sum * off)};
    const Moments all = merged_over_block(own, block, of_warps, Pooled());
    if (block.thread() == 0) of_parts[item] = all;
  }
};

struct RowMoments {
  const Moments* of_parts;
  int64_t rows, parts;
  double* both;

  ANYSHARD_DEVICE void operator()(int64_t row) const {
    Moments all{};
    for (int64_t part = 0; part < parts; ++part)
      all = Pooled()(all, of_parts[(row * parts) + part]);
    both[row] = all[1];
    both[rows + row] = all[2] < 0 ? 0 : all[2] / all[0];
  }
};

template <class T>
struct Affine {
  const T* values;
  const T* other;  // or null
  const T* factors;
  int64_t count, rows, length;
  T* result;

  static constexpr int kEach = 4;  // elements for each thread, which share a division

  ANYSHARD_DEVICE void operator()(int64_t item) const {
    int64_t at = item * kEach;
    int64_t row = at / length % rows, column = at % length;
    ANYSHARD_UNROLL
    for (int k = 0; k < kEach; ++k, ++at) {
      if (at >= count) break;
      const T* own = factors + (4 * row);
      const T y = ((values[at] - own[0]) * own[1]) + own[2];
      result[at] = other != nullptr ? y + (other[at] * own[3]) : y;
      if (++column < length) continue;
      column = 0;
      row = row + 1 < rows ? row + 1 : 0;
    }
  }
};

}  // namespace

void row_moments(const at::TensorBase& x, const at::TensorBase& scratch,
                 const at::TensorBase& both) {
  const int64_t rows = x.size(1), parts = scratch.size(1);
  auto* of_parts = static_cast<Moments*>(scratch.mutable_data_ptr());
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    for_each_block(
        x, rows * parts,
        PartMoments<T>{x.const_data_ptr<T>(), x.size(0), rows, x.size(2), parts, of_parts});
  };
  x.scalar_type() == at::kFloat ? run(float{}) : run(double{});
  for_each_item(x, rows, RowMoments{of_parts, rows, parts, both.mutable_data_ptr<double>()});
}

void row_affine(const at::TensorBase& x, const at::TensorBase& other, const at::TensorBase& factors,
                const at::TensorBase& result) {
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    for_each_item(
        x, ceil_div(x.numel(), Affine<T>::kEach),
        Affine<T>{x.const_data_ptr<T>(), other.defined() ? other.const_data_ptr<T>() : nullptr,
                  factors.const_data_ptr<T>(), x.numel(), x.size(1), x.size(2),
                  result.mutable_data_ptr<T>()});
  };
  x.scalar_type() == at::kFloat ? run(float{}) : run(double{});
}

}  // namespace anyshard::cuda
