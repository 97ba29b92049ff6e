#include "kernels/top_indices.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

// All that beat the k-th value, and then the earliest that equal it.
at::Tensor top_indices_aten(const at::Tensor& x, int64_t k) {
  const int64_t width = x.size(-1);
  const at::Tensor last = std::get<0>(x.topk(k)).narrow(-1, k - 1, 1);
  const at::Tensor beats = (x > last) | (x.isnan() & ~last.isnan());
  const at::Tensor ties = (x == last) | (x.isnan() & last.isnan());
  const auto options = x.options().dtype(width < INT32_MAX ? at::kInt : at::kLong);
  const at::Tensor merit =
      (ties * at::arange(width, 0, -1, options)).masked_fill_(beats, width + 1);
  return std::get<0>(std::get<1>(merit.topk(k)).sort(-1));
}

}  // namespace

at::Tensor top_indices(const at::Tensor& logits, int64_t k) {
  const int64_t width = logits.size(-1);
  TORCH_CHECK(k >= 0 && k <= width, "selected index k=", k, " out of range for a length of ",
              width);
  at::DimVector shape(logits.sizes());
  shape.back() = k;
  at::Tensor result = new_output(shape, at::kLong, logits.device());
  if (result.numel() == 0) return result;
  if (!has_cpu_kernels(logits)) return result.copy_(top_indices_aten(logits.detach(), k));
  at::Tensor rows = materialized(logits.detach()).reshape({-1, width});
  if (rows.stride(1) != 1) rows = rows.contiguous();
  const auto* data = static_cast<const std::byte*>(rows.const_data_ptr());
  auto* out = result.mutable_data_ptr<int64_t>();
  at::parallel_for(0, rows.size(0), 1 + (kParallelGrain / width), [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      vector_kernels().top_indices(rows.scalar_type(),
                                   data + (row * rows.stride(0) * rows.element_size()), width, k,
                                   out + (row * k));
    }
  });
  return result;
}

}  // namespace anyshard
