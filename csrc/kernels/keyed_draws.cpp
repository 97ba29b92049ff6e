#include "kernels/keyed_draws.h"

#include <ATen/Parallel.h>

#include "kernels/dispatch.h"
#include "kernels/keyed_bernoulli.h"
#include "kernels/output.h"

namespace anyshard {

bool can_draw_by_key(const at::Tensor& like) {
  return like.is_cpu() || device_kernels(like) != nullptr;
}

at::Tensor keyed_bernoulli(const at::Tensor& key, uint64_t stream, at::IntArrayRef shape,
                           double chance) {
  TORCH_CHECK(chance >= 0 && chance <= 1,
              "bernoulli_ expects p to be in [0, 1], but got p=", chance);
  TORCH_CHECK(key.numel() == 1 && can_draw_by_key(key), "the key must be one number, on the CPU ",
              "or on a device that has anyshard's kernels");
  at::Tensor result = new_output(shape, at::kBool, key.device());
  const KeyedBernoulli draws{key.const_data_ptr<int64_t>(), stream,
                             static_cast<uint64_t>(std::ldexp(chance, 32)),
                             result.mutable_data_ptr<bool>(), result.numel()};
  if (const DeviceKernels* device = device_kernels(key)) {
    device->keyed_bernoulli(result, draws);
  } else {
    at::parallel_for(0, draws.steps(), kParallelGrain, [&](int64_t step, int64_t end) {
      for (; step < end; ++step) draws(step);
    });
  }
  return result;
}

}  // namespace anyshard
