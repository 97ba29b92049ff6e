#include "kernels/keyed_draws.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "kernels/dispatch.h"
#include "kernels/keyed_bernoulli.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

// The ten rounds of Philox 4x32, with each word in an int64.
at::Tensor philox_aten(const at::Tensor& key, uint64_t stream, int64_t steps) {
  const auto low = [](const at::Tensor& x) { return x.bitwise_and(UINT32_MAX); };
  const auto high = [&](const at::Tensor& x) { return low(x.bitwise_right_shift(32)); };
  const at::Tensor step = at::arange(steps, key.options());
  const at::Tensor line = at::full_like(step, static_cast<int64_t>(stream));
  std::array words{low(step), high(step), low(line), high(line)};
  const at::Tensor scalar = key.reshape({});
  for (int64_t round = 0; round < 10; ++round) {
    const at::Tensor first = words[0] * int64_t{0xD2511F53};
    const at::Tensor second = words[2] * int64_t{0xCD9E8D57};
    words = {high(second) ^ words[1] ^ low(scalar + (round * 0x9E3779B9)), low(second),
             high(first) ^ words[3] ^ low(high(scalar) + (round * 0xBB67AE85)), low(first)};
  }
  return at::stack(words, 1).flatten();
}

}  // namespace

bool can_draw_by_key(const at::Tensor& like) {
  return like.is_cpu() || device_kernels(like) != nullptr;
}

at::Tensor keyed_bernoulli(const at::Tensor& key, uint64_t stream, at::IntArrayRef shape,
                           double chance) {
  TORCH_CHECK(chance >= 0 && chance <= 1,
              "bernoulli_ expects p to be in [0, 1], but got p=", chance);
  TORCH_CHECK(key.numel() == 1, "the key must be one number");
  at::Tensor result = new_output(shape, at::kBool, key.device());
  const KeyedBernoulli draws{key.const_data_ptr<int64_t>(), stream,
                             static_cast<uint64_t>(std::ldexp(chance, 32)),
                             result.mutable_data_ptr<bool>(), result.numel()};
  if (const DeviceKernels* device = device_kernels(key)) {
    device->keyed_bernoulli(result, draws);
  } else if (!has_cpu_kernels(key)) {
    const at::Tensor words = philox_aten(key, stream, draws.steps()).slice(0, 0, draws.length);
    result = words.lt(static_cast<int64_t>(draws.threshold)).view(shape);
  } else {
    at::parallel_for(0, draws.steps(), kParallelGrain, [&](int64_t step, int64_t end) {
      for (; step < end; ++step) draws(step);
    });
  }
  return result;
}

}  // namespace anyshard
