#include "kernels/resample.h"

#include <ATen/Parallel.h>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

template <class T>
void apply_taps_cpu(const Taps& taps, const at::Tensor& x, const at::Tensor& result) {
  const int64_t inner = product(x.sizes().slice(taps.dim + 1));
  const int64_t read = x.size(taps.dim) * inner;
  const int64_t written = taps.length * inner;
  const int64_t count = taps.to.numel();
  const auto* to = taps.to.const_data_ptr<int64_t>();
  const auto* from = taps.from.const_data_ptr<int64_t>();
  const T* weights = taps.weights.const_data_ptr<T>();
  const auto one_slab = [&](const T* __restrict in, T* __restrict out) {
    std::fill_n(out, written, T{0});
    if (inner == 1) {
      for (int64_t tap = 0; tap < count; ++tap) out[to[tap]] += weights[tap] * in[from[tap]];
      return;
    }
    for (int64_t tap = 0; tap < count; ++tap) {
      const T weight = weights[tap];
      const T* source = in + (from[tap] * inner);
      T* target = out + (to[tap] * inner);
      for (int64_t i = 0; i < inner; ++i) target[i] += weight * source[i];
    }
  };
  const T* input = x.const_data_ptr<T>();
  T* output = result.mutable_data_ptr<T>();
  at::parallel_for(0, result.numel() / written, ceil_div(kParallelGrain, written),
                   [&](int64_t slab, int64_t end) {
                     for (; slab < end; ++slab)
                       one_slab(input + (slab * read), output + (slab * written));
                   });
}

}  // namespace

at::Tensor apply_taps(const Taps& taps, const at::Tensor& x) {
  Shape shape = x.sizes().vec();
  shape[taps.dim] = taps.length;
  at::Tensor result = new_output(shape, x.scalar_type(), x.device());
  if (result.numel() == 0) return result;
  if (!has_cpu_kernels(x)) {
    Shape along(x.dim() - taps.dim, 1);
    along[0] = taps.weights.numel();
    const at::Tensor terms = x.index_select(taps.dim, taps.from).mul_(taps.weights.view(along));
    return result.zero_().index_add_(taps.dim, taps.to, terms);
  }
  const auto kernel =
      x.scalar_type() == at::kFloat ? apply_taps_cpu<float> : apply_taps_cpu<double>;
  kernel(taps, materialized(x).contiguous(), result);
  return result;
}

}  // namespace anyshard
