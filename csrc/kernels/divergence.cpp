#include "kernels/divergence.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include <limits>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

at::Tensor as_packed(const at::Tensor& x) { return materialized(x.contiguous()); }

template <class Kernel>
void for_pairs_of_rows(const at::Tensor& logits, const at::Tensor& target, double scale,
                       Kernel kernel) {
  const at::Tensor x = as_packed(logits);
  const at::Tensor y = as_packed(target);
  const cpu::DivergenceRows rows{x.scalar_type(), x.const_data_ptr(), y.const_data_ptr(), x.size(1),
                                 scale};
  at::parallel_for(0, x.size(0), 1 + (kParallelGrain / (rows.width + 1)),
                   [&](int64_t begin, int64_t end) { kernel(rows, begin, end); });
}

at::Tensor as_wide(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

at::Tensor divergence_stats_aten(const at::Tensor& logits, const at::Tensor& target, double scale) {
  const auto max_and_gaps = [scale](const at::Tensor& x) {
    const at::Tensor max =
        x.size(1) > 0
            ? x.amax(1)
            : at::full({x.size(0)}, -std::numeric_limits<double>::infinity(), x.options());
    return std::pair(max, (x - max.masked_fill(max.isneginf(), 0).unsqueeze(1)) * scale);
  };
  const auto [max, d] = max_and_gaps(as_wide(logits));
  const auto [target_max, target_d] = max_and_gaps(as_wide(target));
  const at::Tensor target_e = target_d.exp();
  const at::Tensor gap = (target_e * (target_d - d).masked_fill(target_e == 0, 0)).sum(1);
  return at::stack({max, d.exp().sum(1), target_max, target_e.sum(1), gap}, 1);
}

std::array<at::Tensor, 2> divergence_gradients_aten(const at::Tensor& logits,
                                                    const at::Tensor& target, double scale,
                                                    const at::Tensor& factors,
                                                    std::array<bool, 2> needs) {
  const auto factor = [&](int64_t column) { return factors.narrow(1, column, 1); };
  const at::Tensor d = (as_wide(logits) - factor(divergence::kShift)) * scale;
  const at::Tensor target_d = (as_wide(target) - factor(divergence::kTargetShift)) * scale;
  const at::Tensor target_e = target_d.exp();
  const at::Tensor b = factor(divergence::kOfTargetExp);
  std::array<at::Tensor, 2> gradients;
  if (needs[0]) {
    gradients[0] = (factor(divergence::kOfExp) * d.exp() - b * target_e).to(logits.scalar_type());
  }
  if (needs[1]) {
    const at::Tensor gap = (target_d - d).masked_fill(target_e == 0, 0);
    gradients[1] =
        (target_e * (factor(divergence::kTargetOffset) + b * gap)).to(target.scalar_type());
  }
  return gradients;
}

}  // namespace

at::Tensor divergence_stats(const at::Tensor& logits, const at::Tensor& target, double scale) {
  TORCH_CHECK(logits.dim() == 2 && logits.sizes() == target.sizes() &&
                  logits.dtype() == target.dtype() && logits.device() == target.device(),
              "the logits and their target must be matrices of one shape, dtype and device");
  const DeviceKernels* device = device_kernels(logits);
  if (!has_cpu_kernels(logits) && device == nullptr)
    return divergence_stats_aten(logits, target, scale);
  at::Tensor stats = new_output({logits.size(0), divergence::kStats},
                                at::toOpMathType(logits.scalar_type()), logits.device());
  if (device != nullptr) {
    device->divergence_stats({as_packed(logits), as_packed(target), scale}, stats);
    return stats;
  }
  void* out = stats.mutable_data_ptr();
  for_pairs_of_rows(logits, target, scale, [&](const auto& rows, int64_t begin, int64_t end) {
    vector_kernels().divergence_stats(rows, out, begin, end);
  });
  return stats;
}

std::array<at::Tensor, 2> divergence_gradients(const at::Tensor& logits, const at::Tensor& target,
                                               double scale, const at::Tensor& factors,
                                               std::array<bool, 2> needs) {
  const DeviceKernels* device = device_kernels(logits);
  if ((!has_cpu_kernels(logits) && device == nullptr) || at::GradMode::is_enabled()) {
    return divergence_gradients_aten(logits, target, scale, factors, needs);
  }
  std::array<at::Tensor, 2> gradients;
  std::array<void*, 2> out{};
  for (size_t i = 0; i < 2; ++i) {
    if (!needs[i]) continue;
    gradients[i] = new_output(logits.sizes(), logits.scalar_type(), logits.device());
    out[i] = gradients[i].mutable_data_ptr();
  }
  const at::Tensor packed = factors.contiguous();
  if (device != nullptr) {
    device->divergence_gradients({as_packed(logits), as_packed(target), scale}, packed,
                                 gradients[0], gradients[1]);
    return gradients;
  }
  const void* in = packed.const_data_ptr();
  for_pairs_of_rows(logits, target, scale, [&](const auto& rows, int64_t begin, int64_t end) {
    vector_kernels().divergence_gradients(rows, in, out[0], out[1], begin, end);
  });
  return gradients;
}

}  // namespace anyshard
