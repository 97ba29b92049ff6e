#include "kernels/loss_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

#include "kernels/copy.h"
#include "kernels/cpu/copy_cpu.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// The rows of `logits` where they lie, so that a slice such as logits[:, :-1] is not copied.
class NativeRows {
 public:
  NativeRows(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
             const RowOptions& options)
      : logits_(materialized(logits.stride(-1) == 1 ? logits : logits.contiguous())),
        index_(index.contiguous()),
        weight_(weight.defined() ? weight.contiguous() : weight),
        options_(options) {}

  [[nodiscard]] Rows on_device() const { return {logits_, index_, weight_, options_}; }

  template <class Kernel>
  void on_cpu(bool streams, Kernel kernel) const {
    const std::vector<int64_t> starts = offsets();
    const cpu::LossRows rows{.dtype = logits_.scalar_type(),
                             .logits = logits_.const_data_ptr(),
                             .offsets = starts.data(),
                             .width = logits_.size(-1),
                             .index = index_.const_data_ptr<int64_t>(),
                             .picks = index_.size(1),
                             .start = options_.start,
                             .weight = weight_.defined() ? weight_.const_data_ptr() : nullptr,
                             .softcap = options_.softcap,
                             .scale = options_.scale,
                             .entropy = options_.entropy,
                             .skip_ignored = options_.skip_ignored,
                             .streams = streams};
    at::parallel_for(0, std::ssize(starts), 1 + (kParallelGrain / (rows.width + 1)),
                     [&](int64_t begin, int64_t end) { kernel(rows, begin, end); });
  }

 private:
  [[nodiscard]] std::vector<int64_t> offsets() const {
    std::vector<int64_t> outer{0};
    for (int64_t d = 0; d + 1 < logits_.dim(); ++d) {
      std::vector<int64_t> inner;
      inner.reserve(outer.size() * logits_.size(d));
      for (const int64_t offset : outer) {
        for (int64_t i = 0; i < logits_.size(d); ++i) {
          inner.push_back(logits_.numel() > 0 ? offset + (i * logits_.stride(d)) : 0);
        }
      }
      outer = std::move(inner);
    }
    return outer;
  }

  at::Tensor logits_;
  at::Tensor index_;
  at::Tensor weight_;
  RowOptions options_;
};

at::Tensor capped_rows(const at::Tensor& logits, int64_t rows, const RowOptions& options) {
  const at::Tensor x =
      logits.reshape({rows, logits.size(-1)}).to(at::toOpMathType(logits.scalar_type()));
  return options.softcap != 0 ? (x / options.softcap).tanh() * options.softcap : x;
}

// The index within this shard, clamped, and where another rank owns it or nobody does.
std::pair<at::Tensor, at::Tensor> local_index(const at::Tensor& index, int64_t start,
                                              int64_t width) {
  const at::Tensor local = index - start;
  const at::Tensor clamped = local.clamp(0, width - 1);
  return {clamped, clamped != local};
}

at::Tensor row_stats_aten(const at::Tensor& logits, const at::Tensor& index,
                          const at::Tensor& weight, const RowOptions& options) {
  const int64_t rows = index.size(0);
  const at::Tensor u = capped_rows(logits, rows, options);
  at::Tensor max = at::full({rows}, kMinusInfinity, u.options());
  at::Tensor picked = at::zeros_like(index, u.options());
  if (u.size(1) > 0) {
    const auto [local, foreign] = local_index(index, options.start, u.size(1));
    max = u.amax(1);
    picked = u.gather(1, local).masked_fill(foreign, 0);
  }
  const at::Tensor d = (u - max.masked_fill(max.isneginf(), 0).unsqueeze(1)) * options.scale;
  const at::Tensor e = d.exp();
  const at::Tensor zero = at::zeros_like(max);
  const at::Tensor stats =
      at::stack({max, e.sum(1), options.entropy ? (e * d.clamp_min(-1e4)).sum(1) : zero,
                 weight.defined() ? (d * weight).sum(1) : zero,
                 weight.defined() ? zero + weight.sum() : zero},
                1);
  at::Tensor result = at::cat({stats, picked}, 1);
  if (options.skip_ignored) {
    const at::Tensor skipped = index.lt(0).all(1);
    result.masked_fill_(skipped.unsqueeze(1), 0).select(1, kSum).masked_fill_(skipped, 1);
  }
  return result;
}

at::Tensor row_gradient_aten(const at::Tensor& logits, const at::Tensor& index,
                             const at::Tensor& weight, const RowOptions& options,
                             const at::Tensor& factors) {
  const auto factor = [&](int64_t column) { return factors.narrow(1, column, 1); };
  at::Tensor u = capped_rows(logits, index.size(0), options);
  if (options.skip_ignored) u = u.masked_fill(index.lt(0).all(1, /*keepdim=*/true), 0);
  const at::Tensor d = (u - factor(kShift)) * options.scale;
  at::Tensor of_exp = factor(kOfExp);
  if (options.entropy) of_exp = of_exp + factor(kOfExpMoment) * d.clamp_min(-1e4);
  at::Tensor g = d.exp() * of_exp;
  if (weight.defined()) g = g + factor(kOfWeight) * weight;
  if (u.size(1) > 0) {
    const auto [local, foreign] = local_index(index, options.start, u.size(1));
    g = g.scatter_add(1, local, factors.slice(1, kFactors).masked_fill(foreign, 0));
  }
  if (options.softcap != 0) g = g * (1 - (u / options.softcap).square());
  return g.to(logits.scalar_type()).reshape(logits.sizes());
}

}  // namespace

at::Tensor row_stats(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
                     const RowOptions& options) {
  const DeviceKernels* device = device_kernels(logits);
  if (!has_cpu_kernels(logits) && device == nullptr)
    return row_stats_aten(logits, index, weight, options);
  at::Tensor stats = new_output({index.size(0), kStats + index.size(1)},
                                at::toOpMathType(logits.scalar_type()), logits.device());
  const NativeRows native(logits, index, weight, options);
  if (device != nullptr) {
    device->row_stats(native.on_device(), stats);
    return stats;
  }
  void* out = stats.mutable_data_ptr();
  native.on_cpu(false, [&](const auto& rows, int64_t begin, int64_t end) {
    vector_kernels().row_stats(rows, out, begin, end);
  });
  return stats;
}

at::Tensor row_gradient(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
                        const RowOptions& options, const at::Tensor& factors, bool in_place) {
  const DeviceKernels* device = device_kernels(logits);
  if ((!has_cpu_kernels(logits) && device == nullptr) || at::GradMode::is_enabled()) {
    return row_gradient_aten(logits, index, weight, options, factors);
  }
  in_place = in_place && logits.is_contiguous();
  at::Tensor gradient =
      in_place ? logits : new_output(logits.sizes(), logits.scalar_type(), logits.device());
  const at::Tensor packed = factors.contiguous();
  const NativeRows native(logits, index, weight, options);
  if (device != nullptr) {
    device->row_gradient(native.on_device(), packed,
                         new_output(index.sizes(), packed.scalar_type(), packed.device()),
                         gradient);
    return gradient;
  }
  const void* in = packed.const_data_ptr();
  void* out = gradient.mutable_data_ptr();
  const bool streams = !in_place && gradient.numel() * gradient.element_size() >= cpu::kStreamFrom;
  native.on_cpu(streams, [&](const auto& rows, int64_t begin, int64_t end) {
    vector_kernels().row_gradient(rows, in, out, begin, end);
  });
  return gradient;
}

}  // namespace anyshard
