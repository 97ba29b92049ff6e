#include "kernels/indices.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/dispatch.h"

namespace anyshard {

uint64_t checksum_of(at::Tensor tensor, uint64_t seed) {
  const at::NoGradGuard no_history;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  const at::Tensor values = materialized(tensor).cpu().contiguous();
  return checksum(values.const_data_ptr(), values.nbytes(), seed);
}

void check_range(const at::Tensor& index, int64_t length, std::optional<int64_t> ignored,
                 std::string_view what, std::string_view range, bool may_wait) {
  if (index.is_meta()) return;
  const auto bounds = [&] { return c10::str(" is out of bounds for ", range, " of ", length); };
  const at::Tensor dense = materialized(index).to(at::kLong).contiguous();
  if (may_wait) {
    const at::Tensor here = dense.cpu();
    for (const int64_t value : std::span(here.const_data_ptr<int64_t>(), here.numel())) {
      TORCH_CHECK_INDEX((value >= 0 && value < length) || value == ignored, what, " ", value,
                        bounds());
    }
  } else if (const DeviceKernels* device = device_kernels(index)) {
    device->assert_in_range(dense, length, ignored);
  } else {
    at::Tensor inside = dense.ge(0) & dense.lt(length);
    if (ignored) inside = inside | dense.eq(*ignored);
    at::_assert_async(inside.all(), c10::str(what, bounds()));
  }
}

at::Tensor local_indices(const at::Tensor& index, const at::Tensor& stretches, int64_t period,
                         int64_t held) {
  const at::Tensor on_device = stretches.to(index.device(), at::kLong, /*non_blocking=*/true);
  const at::Tensor starts = on_device[0];
  const at::Tensor lengths = on_device[1];
  const at::Tensor within = index.remainder(period).contiguous();
  const at::Tensor run = (at::searchsorted(starts, within, false, /*right=*/true) - 1).clamp_min(0);
  const at::Tensor offset = within - starts.index({run});
  const at::Tensor local = (index.div(period, "floor") * lengths.sum()) +
                           (lengths.cumsum(0) - lengths).index({run}) + offset;
  const at::Tensor is_held = (offset >= 0) & (offset < lengths.index({run}));
  return at::where(index < 0, index, at::where(is_held, local, held));
}

}  // namespace anyshard
